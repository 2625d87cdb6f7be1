"""Replay a step's kernels as CUDA graphs. A small model's kernels take the host longer to launch than a GPU to run."""

import gc
from collections.abc import Callable
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

import torch

from forerun.arch.cuda_graphs import suits_cuda_graphs
from forerun.arch.objectives import objective_of
from forerun.job.resolved import ResolvedJob
from forerun.model.kernels.grouped_matmul import has_grouped_kernel
from forerun.train.accumulation import Stepper
from forerun.train.batches import Batch
from forerun.train.forward_pass import StepSums
from forerun.train.loop import StepUpdater
from forerun.train.optim.updater import StepTotals
from forerun.train.train_state import TrainState

# A graph keeps its activations' memory to itself, so validation needs room beside it.
_MOST_MEMORY_SHARE = 0.5

Outputs = TypeVar("Outputs")


def stepper_and_updater(job: ResolvedJob, train_state: TrainState) -> tuple[Stepper, StepUpdater]:
    if not _can_capture(job, train_state):
        return train_state.stepper, train_state.updater
    step = GraphedStep(train_state)
    return step, step


def _can_capture(job: ResolvedJob, train_state: TrainState) -> bool:
    """The host must have no part in a step but to launch the same kernels each time."""
    model, shape, layout, train = train_state.model, job.shape, job.layout, job.train
    device = model.mesh.device
    if device.type != "cuda" or not (train.cuda_graphs and objective_of(train).is_capturable):
        return False
    if train_state.forward_pass.reads_document_lengths:
        return False
    if shape.moe and not has_grouped_kernel(device, model.compute_dtype, (shape.moe.expert_hidden, shape.hidden)):
        return False
    return suits_cuda_graphs(layout, shape.layers, layout.micro_batches(train.global_batch, train.micro_batch))


class _CapturedCall(Generic[Outputs]):
    """Capturing runs no kernel. Each replay writes to the same `outputs`."""

    def __init__(self, function: Callable[[], Outputs], pool: torch.cuda._POOL_HANDLE) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # Another thread pins the next batch meanwhile.
        with torch.cuda.graph(self._graph, pool, capture_error_mode="thread_local"):
            self.outputs = function()

    def replay(self) -> Outputs:
        self._graph.replay()
        return self.outputs


class _CapturedStep(NamedTuple):
    """Two graphs, so that the update is timed apart. The gradients pass between them in their common memory pool."""

    batch: Batch
    forward_backward: _CapturedCall[StepSums]
    update: _CapturedCall[StepTotals]


class GraphedStep:
    """A stepper and its updater, with a captured step for each bound on a batch's targets.

    The first step with each bound runs as usual, to compile. The very first also measures a step's memory.
    """

    def __init__(self, train_state: TrainState) -> None:
        self._stepper = train_state.stepper
        self._updater = train_state.updater
        self._device = train_state.model.mesh.device
        self._lr = torch.zeros((), device=self._device)
        self._pool = torch.cuda.graph_pool_handle()  # steps never overlap, so all of them share it
        self.captured: dict[int | None, _CapturedStep] = {}

    def forward_backward(self, batch: Batch) -> StepSums:
        captured = self.captured.get(batch.max_targets)
        if captured is None:
            return self._stepper.forward_backward(batch)
        for name, field in batch.fields.items():
            captured.batch.fields[name].copy_(field)
        return captured.forward_backward.replay()

    def update(self, lr: float, batch: Batch, sums: StepSums) -> StepTotals:
        self._lr.fill_(lr)
        captured = self.captured.get(batch.max_targets)
        if captured is None:
            totals = self._updater.update(self._lr, batch, sums)
            if self._has_room:
                self.captured[batch.max_targets] = self._capture(batch.map(torch.empty_like))
            return totals
        totals = captured.update.replay()
        # The host counts these for the log, so a graph knows only those of the batch that it was captured with.
        totals.scalars["tokens"].fill_(batch.tokens)
        totals.scalars["masked_flops"].fill_(float(batch.masked_flops))
        return totals

    @cached_property
    def _has_room(self) -> bool:
        own_bytes = torch.cuda.mem_get_info(self._device)[0] + torch.cuda.memory_reserved(self._device)
        return torch.cuda.max_memory_allocated(self._device) <= _MOST_MEMORY_SHARE * own_bytes

    def _capture(self, batch: Batch) -> _CapturedStep:
        gc.collect()  # what is left of the first step's autograd graph would tie the gradients to the default stream
        forward_backward = _CapturedCall(lambda: self._stepper.forward_backward(batch), self._pool)
        update = _CapturedCall(lambda: self._updater.update(self._lr, batch, forward_backward.outputs), self._pool)
        return _CapturedStep(batch, forward_backward, update)
