"""The host's memory. A container sees all of it, but is killed at its own limit."""

from pathlib import Path

_CGROUP_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def host_limit_bytes() -> int:
    import psutil

    limits = (Path(name).read_text().strip() for name in _CGROUP_LIMIT_FILES if Path(name).is_file())
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit != "max")])


def free_host_bytes() -> int:
    import psutil

    return min(psutil.virtual_memory().available, host_limit_bytes() - psutil.Process().memory_info().rss)
