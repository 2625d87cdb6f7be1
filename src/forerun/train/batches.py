"""A rank's rows of a step. Which rows a step has follows from the seed and the step alone."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.counts import training_flops
from forerun.data import IGNORED_TARGET
from forerun.job.layout import Layout
from forerun.job.resolved import ResolvedJob

Rows = tuple[NDArray[np.int64], NDArray[np.int64]]
# From the number of the first row in the run's endless order, and a count, to inputs and targets.
RowSource = Callable[[int, int], Rows]


@dataclass(frozen=True)
class Batch:
    planes_3bt: Tensor  # inputs, targets and positions, in one piece for one copy to the device
    target_tokens: int
    masked_flops: int


def document_positions(inputs_bt: NDArray[Any], end_id: int | None) -> NDArray[np.int64]:
    """An end token is the first token of the next document, as it is in validation."""
    columns = np.arange(inputs_bt.shape[1])
    return columns - np.maximum.accumulate(np.where(inputs_bt == end_id, columns, 0), axis=1)


def padded_size(job: ResolvedJob) -> tuple[int, int]:
    """A rank's rows and their length. Every rank takes as many micro-batches, and a pipeline's are all alike."""
    layout, train = job.layout, job.train
    rows = layout.rows_per_rank(train.global_batch)
    if layout.pp > 1:
        rows = layout.micro_batches(train.global_batch, train.micro_batch) * train.micro_batch
    return rows, padded_length(train.seq_len, layout)


def padded_length(length: int, layout: Layout) -> int:
    slices = layout.tp * layout.cp
    return math.ceil(length / slices) * slices


def padded(rows: Rows, count: int, length: int) -> Rows:
    """With tokens that are no one's target. They come last, so no real token sees them."""
    inputs, targets = rows
    widths = ((0, count - inputs.shape[0]), (0, length - inputs.shape[1]))
    return np.pad(inputs, widths), np.pad(targets, widths, constant_values=IGNORED_TARGET)


def read_batch(job: ResolvedJob, source: RowSource, end_id: int, dp_index: int, step: int) -> Batch:
    rows, dp = job.train.global_batch, job.layout.dp
    first, end = rows * dp_index // dp, rows * (dp_index + 1) // dp
    inputs, targets = padded(source((step - 1) * rows + first, end - first), *padded_size(job))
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
