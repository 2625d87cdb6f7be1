"""Fit a model to the machine: which shapes its layout allows, how to shard them, and what memory takes."""

import math
from collections.abc import Callable
from typing import TypeVar

from forerun.counts import activation_bytes, state_bytes, working_copy_bytes
from forerun.counts.memory import outer_state_bytes, resident_bytes
from forerun.job.errors import InputError
from forerun.job.failures import MEMORY_ADVICE
from forerun.job.hf_config import family_of
from forerun.job.layout import Layout, Place, check_layout, complete_layout
from forerun.job.machine import Machine
from forerun.job.resolved import ResolvedJob
from forerun.job.schema import Job
from forerun.job.shape import Shape, complete_shape

_WIDTHS = (64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096)
_USABLE_MEMORY = 0.85
_MOST_MICRO_BATCH_TOKENS = {"cpu": 4096, "cuda": 65536}
# With m micro-batches, a pipeline of p stages idles for (p - 1) / (m + p - 1) of a step.
_MICRO_BATCHES_A_STAGE = 4

Candidate = TypeVar("Candidate")


def workable_shapes(job: Job, machine: Machine, vocab: int, seq_len: int) -> list[Shape]:
    """Those that can be exported and that the layout can split, smallest first. Raises if there is none."""
    model = job.model
    keys = {"vocab": max(model.vocab or 0, vocab), "context": max(model.context or 0, seq_len)}
    multiple = 2 * (model.heads or model.kv_heads or 1)

    def exportable(hidden: int) -> Shape:
        shape = complete_shape(model.model_copy(update=keys | {"hidden": hidden}))
        family_of(shape)
        return shape

    def splittable(shape: Shape) -> Shape:
        layout_for(job, shape, machine, job.train.global_batch)
        return shape

    widths = [model.hidden] if model.hidden else [math.ceil(width / multiple) * multiple for width in _WIDTHS]
    return _accepted(splittable, _accepted(exportable, widths))


def _accepted(shape_from: Callable[[Candidate], Shape], candidates: list[Candidate]) -> list[Shape]:
    """If all are refused, raises the first refusal."""
    shapes, errors = [], []
    for candidate in candidates:
        try:
            shapes.append(shape_from(candidate))
        except InputError as error:
            errors.append(error)
    if not shapes:
        raise errors[0]
    return shapes


def layout_for(job: Job, shape: Shape, machine: Machine, global_batch: int | None) -> Layout:
    """Replicating is fastest, so it is the default while the state leaves most of the memory free."""
    replicated = complete_layout(job.layout, machine.devices, "none", global_batch)
    check_layout(replicated, shape, global_batch, machine.devices)
    roomy = _state_bytes(shape, job.train.optimizer, replicated, 1) < _bytes_a_rank(machine, replicated) / 3
    return replicated if roomy else complete_layout(job.layout, machine.devices, "full", global_batch)


def _bytes_a_rank(machine: Machine, layout: Layout) -> float:
    return machine.free_memory_bytes / (min(layout.ranks, machine.devices.per_node) if machine.kind == "cpu" else 1)


def _state_bytes(shape: Shape, optimizer: str, layout: Layout, seq_len: int) -> int:
    """Of the fullest rank."""
    first_ranks = range(0, layout.ranks, layout.ranks // layout.pp)
    return max(state_bytes(shape, optimizer, layout, seq_len, rank) for rank in first_ranks)


def _needed_bytes(job: ResolvedJob, micro_batch: int) -> tuple[float, float]:
    """On a rank's device, and on its host."""
    shape, train, layout, first = job.shape, job.train, job.layout, Place(0, 0, 0, 0)
    working = working_copy_bytes(shape, layout, train.seq_len, first, train.value_bytes)
    # A first stage holds a share of the layers, for as many micro-batches as are under way.
    micro_batches = layout.micro_batches(train.global_batch, micro_batch)
    under_way = micro_batches if layout.schedule == "gpipe" and layout.pp > 1 else min(micro_batches, layout.pp)
    activations = activation_bytes(shape, micro_batch * train.seq_len, train.value_bytes, layout.recompute)
    activations_here = activations * under_way / (layout.pp * layout.tp * layout.cp)
    state = _state_bytes(shape, train.optimizer, layout, train.seq_len)
    if layout.offload == "none":
        return state + working + activations_here, 0
    resident = resident_bytes(shape, layout, train.seq_len, first, train.value_bytes)
    parked = activations_here * max(0, 1 - 4 / shape.layers) if layout.offload == "all" else 0
    return resident + working + activations_here - parked, state + resident + parked


def _host_bytes(job: ResolvedJob, machine: Machine, micro_batch: int) -> float:
    on_device, on_host = _needed_bytes(job, micro_batch)
    return (on_host + on_device * (machine.kind == "cpu")) * min(job.layout.ranks, machine.devices.per_node)


def _free_host_bytes(job: ResolvedJob, machine: Machine) -> float:
    return min(machine.free_host_bytes, job.cluster.host_memory or math.inf)


def outer_state_fits(job: ResolvedJob, machine: Machine) -> bool:
    assert job.diloco is not None
    needed_bytes = _host_bytes(job, machine, job.train.micro_batch) + outer_state_bytes(job.shape, job.diloco)
    return needed_bytes < _USABLE_MEMORY * _free_host_bytes(job, machine)


def largest_micro_batch(job: ResolvedJob, machine: Machine) -> int:
    """The fewest micro-batches that fit, as even as they can be."""
    layout = job.layout
    rows = layout.rows_per_rank(job.train.global_batch)
    most_tokens = _MOST_MICRO_BATCH_TOKENS[machine.kind] * layout.tp * layout.cp
    most = min(
        rows // (_MICRO_BATCHES_A_STAGE * layout.pp) if layout.pp > 1 else rows, most_tokens // job.train.seq_len
    )
    usable_bytes = _USABLE_MEMORY * _bytes_a_rank(machine, layout)
    usable_host_bytes = _USABLE_MEMORY * _free_host_bytes(job, machine)
    sizes = (size for size in range(most, 1, -1) if _host_bytes(job, machine, size) < usable_host_bytes)
    fitting = next((size for size in sizes if _needed_bytes(job, size)[0] < usable_bytes), 1)
    return math.ceil(rows / math.ceil(rows / fitting))


def check_memory(job: ResolvedJob, machine: Machine) -> None:
    """Refuse what cannot fit: a host that runs out of memory kills the process without a word."""
    free_gib = _bytes_a_rank(machine, job.layout) / 2**30
    state_gib = _state_bytes(job.shape, job.train.optimizer, job.layout, job.train.seq_len) / 2**30
    host_gib, free_host_gib = (
        _host_bytes(job, machine, job.train.micro_batch) / 2**30,
        _free_host_bytes(job, machine) / 2**30,
    )
    if job.layout.offload != "none" and host_gib > free_host_gib:
        raise InputError(
            f"Out of host memory: offload needs {host_gib:,.1f} GiB, of which {state_gib:,.1f} a rank is FP32 state, "
            f"and {free_host_gib:,.1f} are free within this machine's or container's limit."
        )
    if job.layout.offload == "none" and state_gib > free_gib:
        raise InputError(
            f"Out of memory: weights, gradients and optimizer state need {state_gib:,.1f} GiB a rank, and "
            f"{machine.name} has {free_gib:,.1f} free for each. Choose a smaller model (model.hidden, model.layers, "
            'model.vocab), or more devices with layout.sharding = "full".'
        )
    needed_gib = _needed_bytes(job, job.train.micro_batch)[0] / 2**30
    if machine.kind == "cpu" and needed_gib > free_gib:
        raise InputError(
            f"Out of memory: a step needs about {needed_gib:,.1f} GiB a rank, and {free_gib:,.1f} are free. "
            + MEMORY_ADVICE
        )
