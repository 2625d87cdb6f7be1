"""The folder in which compiled kernels outlast a process and a reboot. PyTorch's default is a temporary one."""

import getpass
import os
import tempfile
from functools import cache
from pathlib import Path

import xxhash

from forerun.core.files import user_cache_folder

CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
_COMPILED_PACKAGES = ("model", "parallel")


def compiles_on(setting: bool | None, is_gpu: bool) -> bool:
    """`setting` is the job's train.compile."""
    return is_gpu if setting is None else setting


def compile_cache_folder() -> Path:
    """Importing PyTorch's compiler sets the variable to its default, so that value is not taken as the user's."""
    given = os.environ.get(CACHE_VARIABLE)
    try:
        torchs_default = Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
        user_cache = user_cache_folder()
    except (KeyError, OSError, RuntimeError):  # a container's user may have neither a name nor a home
        return Path(given or Path(tempfile.gettempdir(), f"torchinductor_uid_{os.getuid()}"))
    return Path(given) if given and Path(given) != torchs_default else user_cache / "compiled"


@cache
def compiled_code_fingerprint() -> str:
    """PyTorch's cache keys name a custom operator, and would miss a change to its definition."""
    digest = xxhash.xxh3_64()
    for package in _COMPILED_PACKAGES:
        for path in sorted((Path(__file__).parents[1] / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
