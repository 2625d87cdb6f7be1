"""Time the host's part of a step. No kernel runs on the null library, so CPU time is all spent on launching them."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.gpu_dry.null_cuda import NullCuda
from forerun.train.batches import Batch
from forerun.train.train_state import TrainState

_REPEATS = 7


class HostWork(NamedTuple):
    cpu_seconds: float
    kernels: int


def time_host(train_state: TrainState, batch: Batch, null: NullCuda, lr: float) -> tuple[HostWork, HostWork]:
    """The fastest of several forward and backward passes over `batch`, and of their updates."""

    def timed(log: list[HostWork], function: Callable[..., Any], *arguments: Any) -> Any:
        launches_before = null.launches()
        start = time.process_time()
        result = function(*arguments)
        log.append(HostWork(time.process_time() - start, null.launches() - launches_before))
        return result

    passes: list[HostWork] = []
    updates: list[HostWork] = []
    for _ in range(_REPEATS):
        sums = timed(passes, train_state.stepper.forward_backward, batch)
        timed(updates, train_state.updater.update, lr, batch, sums)
    return min(passes), min(updates)
