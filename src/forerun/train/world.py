"""Join the ranks of a run into a process group."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from forerun.job.layout import Layout
from forerun.job.section import parse_seconds


def keep_to_loopback() -> None:
    interface = "lo0" if sys.platform == "darwin" else "lo"
    os.environ |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}


@contextmanager
def joined(store: dist.Store, layout: Layout, rank: int, local_rank: int, device_kind: str) -> Iterator[torch.device]:
    """A rank that waits longer than `hang_timeout` for another fails, so a hang anywhere ends them all."""
    on_gpu = device_kind == "cuda"
    device = torch.device("cuda", local_rank) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=store,
        rank=rank,
        world_size=layout.ranks,
        timeout=timedelta(seconds=parse_seconds(layout.hang_timeout)),
        device_id=device if on_gpu else None,
    )
    yield device
    # Not after a failure: that would wait for ranks that are gone.
    dist.destroy_process_group()
