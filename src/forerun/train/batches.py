"""A step's batch: which rows it holds follows from the seed and the step alone."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.counts import training_flops
from forerun.job.resolved import ResolvedJob

Rows = tuple[NDArray[np.int64], NDArray[np.int64]]


@dataclass(frozen=True)
class Batch:
    planes_3bt: Tensor  # inputs, targets and positions, in one piece for one copy to the device
    target_tokens: int
    masked_flops: int


def document_positions(inputs_bt: NDArray[Any], end_id: int | None) -> NDArray[np.int64]:
    """An end token is the first token of the next document, as it is in validation."""
    columns = np.arange(inputs_bt.shape[1])
    return columns - np.maximum.accumulate(np.where(inputs_bt == end_id, columns, 0), axis=1)


def make_batch(job: ResolvedJob, rows: Rows, end_id: int) -> Batch:
    inputs, targets = rows
    positions = document_positions(inputs, end_id if job.train.document_mask else None)
    counted = targets >= 0
    planes = torch.from_numpy(np.stack((inputs, targets, positions)))
    return Batch(planes, int(counted.sum()), training_flops(job.shape, positions[counted]))


def batches_on(device: torch.device, batch_of_step: Callable[[int], Batch], steps: range) -> Iterator[Batch]:
    """For a GPU, a thread reads the next batch into pinned memory while this one trains."""
    if device.type == "cpu":
        yield from map(batch_of_step, steps)
        return

    def pinned(step: int) -> Batch:
        batch = batch_of_step(step)
        with torch.cuda.device(device):
            return replace(batch, planes_3bt=batch.planes_3bt.pin_memory())

    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(pinned, steps.start)
        for step in steps:
            batch, coming = coming.result(), reader.submit(pinned, step + 1)
            yield replace(batch, planes_3bt=batch.planes_3bt.to(device, non_blocking=True))
