"""The peak memory of a device: Forerun's by what its trainer holds, other trainers' by their usual habits."""

from typing import NamedTuple

from forerun.counts.activations import saved_values
from forerun.counts.memory import UPDATE_CHUNK_VALUES, logits_chunk_rows
from forerun.job.layout import Layout
from forerun.job.schema import Recompute
from forerun.plan.constants import MemoryConstants
from forerun.plan.hardware import GIB
from forerun.plan.shares import Stage, Values, splits_experts_by_tp
from forerun.plan.workload import Workload

# Python, torch and the rest, as a CPU run's resident size shows them. On a GPU: cuBLAS's and the compiler's workspaces.
CPU_RUNTIME_BYTES, _GPU_WORKSPACE_BYTES = 0.42 * GIB, 0.25 * GIB
_CPU_HEAP_SLACK = 1.25  # freed activations stay in the heap, and leave gaps
_NARROW_ACTIVATION_SHARE = 0.65  # assumed, where the inputs of products are kept in FP8
_BLOCKS_ON_DEVICE = 3  # while the others' activations are parked


class Activations(NamedTuple):
    """Bytes a token of one block."""

    kept: float
    whole: float  # with nothing recomputed
    passing: float  # gradients on their way through it


class Memory(NamedTuple):
    """Bytes."""

    weights: float
    gradients: float
    optimizer: float
    working_copies: float
    activations: float
    logits: float
    buffers: float
    reused: float = 0.0  # negative: with one micro-batch, gradients appear as activations go


class Footprint(NamedTuple):
    total: float
    device: Memory
    stage: Stage
    values: Values
    parked_bytes: float


def block_activations(workload: Workload, moe: bool, tp: int, ep: int, recompute: Recompute) -> Activations:
    shape = workload.shape
    saved = saved_values(shape, shape.layers - 1 if moe else 0)
    stream = saved.stream / (tp if workload.sequence_parallel else 1)
    # Forerun keeps a half's gathered input. Megatron gathers it again in backward.
    normed = stream if workload.trainer == "megatron" else saved.stream
    attention = stream + normed + (saved.attention + workload.own * shape.heads * shape.head_dim) / tp
    rows = (
        saved.routed_rows / (1 if splits_experts_by_tp(workload, ep) else tp) * (1 if workload.own and ep == 1 else 2)
    )
    inner = normed + (saved.inner + saved.routed_inner) / tp + rows
    kept = whole = attention + stream + inner
    if recompute == "full":
        kept = stream
    elif recompute == "selective" and workload.flash_attention:
        kept = {"forerun": whole - inner + normed, "fsdp": whole / 2, "megatron": whole - inner / 3}[workload.trainer]
    return Activations(*(workload.value_bytes * values for values in (kept, whole, 2 * inner / 3 + 2 * stream)))


def in_flight(layout: Layout, rank: int, micro_batches: int) -> float:
    """Micro-batches whose activations a rank of the pipeline holds at once."""
    pp, virtual = layout.pp, layout.virtual_stages
    if layout.schedule == "gpipe" and pp > 1:
        return micro_batches
    return min(micro_batches, pp - rank if virtual == 1 else (2 * (pp - rank) - 1 + (virtual - 1) * pp) / virtual)


def own_footprint(
    workload: Workload,
    on_cpu: bool,
    factor: float,
    layout: Layout,
    stage: Stage,
    values: Values,
    units: tuple[Values, Values, Values],
    blocks: tuple[Activations, Activations],
    micro_batch: int,
    micro_batches: int,
) -> Footprint:
    """`factor` is a calibration's, on all but the state."""
    size, (dense, moe), sharded = workload.value_bytes, blocks, layout.shards > 1
    tokens, under_way = micro_batch * workload.seq_len / layout.cp, in_flight(layout, stage.rank, micro_batches)
    block = moe if stage.moe and moe.whole > dense.whole * bool(stage.dense) else dense
    kept, parked = tokens * under_way * (stage.dense * dense.kept + stage.moe * moe.kept), 0.0
    if layout.offload == "all":
        kept, parked = min(kept, _BLOCKS_ON_DEVICE * tokens * block.kept), kept
    activations = (kept + tokens * (block.whole - block.kept + block.passing)) * (_CPU_HEAP_SLACK if on_cpu else 1)

    computed, table = values.common + values.experts, units[2].common
    largest = units[1].common + units[1].experts if stage.moe else units[0].common
    if not sharded:
        # Each forward pass casts the masters, and backward needs the casts.
        casts = largest if layout.recompute == "full" else computed * under_way
        working = size * casts * (size < 4 and layout.offload == "none") + size * largest
    elif layout.sharding in ("zero1", "zero2"):
        working = computed * (size + 4 * (layout.sharding == "zero1")) + (size + 4) * largest
    else:  # the head, the block at work and the one being fetched, each with a gradient
        working = (table * (stage.first or stage.last) + 2 * largest) * (size + 4)
    logits = 0.0
    if stage.last:
        vocab = workload.shape.vocab
        chunk = min(tokens, logits_chunk_rows(vocab, not on_cpu)) * vocab / layout.tp
        logits = chunk * (12 if layout.tp > 1 else size if on_cpu else 2 * size) + table * (4 + size)

    chunk_values = min(values.held, max(UPDATE_CHUNK_VALUES["cpu" if on_cpu else "cuda"], largest / 8))
    update = chunk_values * (4 + 4 * size) * (values.held_muon > 0)
    held, moments, reused = values.held, 8 * values.held - 4 * values.held_muon, 0.0
    if layout.offload == "none":
        state = 4 * held, 4 * held, moments
        if micro_batches == 1 and not on_cpu:
            reused = -min(4 * held, kept)
    else:
        state, update = (
            (size * held, min(size * held, size * (2 * largest + table)), 0.0),
            update + 3 * 16 * chunk_values,
        )
    spare = update - activations - logits - reused
    buffers = (CPU_RUNTIME_BYTES if on_cpu else _GPU_WORKSPACE_BYTES) + (spare if spare > 0 else 0)
    device = Memory(*state, factor * working, factor * activations, factor * logits, factor * buffers, factor * reused)
    return Footprint(sum(device), device, stage, values, parked)


def other_footprint(
    workload: Workload,
    constants: MemoryConstants,
    is_eager: bool,
    layout: Layout,
    stage: Stage,
    values: Values,
    units: tuple[Values, Values, Values],
    blocks: tuple[Activations, Activations],
    micro_batch: int,
    micro_batches: int,
) -> Footprint:
    shape, size, (dense, moe) = workload.shape, workload.value_bytes, blocks
    tokens, under_way = micro_batch * workload.seq_len / layout.cp, in_flight(layout, stage.rank, micro_batches)
    block = moe if stage.moe else dense
    kept = under_way * (stage.dense * dense.kept + stage.moe * moe.kept) + block.whole - block.kept + block.passing
    activations = tokens * kept * (constants.eager_activation_factor if is_eager else constants.activation_factor)
    if workload.lean and workload.precision in ("fp8", "fp4"):
        activations *= _NARROW_ACTIVATION_SHARE
    if not workload.flash_attention:
        layers = 1 + under_way * (stage.dense + stage.moe) * (layout.recompute == "none")
        activations += constants.score_bytes * tokens * workload.seq_len * shape.heads / layout.tp * layers
    fused = workload.lean or workload.trainer == "megatron"
    logit_bytes = constants.fused_logit_bytes if fused else constants.plain_logit_bytes
    # An eager trainer gathers the logits of all tensor ranks, and takes the loss in FP32.
    logits = (
        stage.last * tokens * shape.vocab * (constants.gathered_logit_bytes if is_eager else logit_bytes / layout.tp)
    )

    computed, held, gradient_bytes = values.common + values.experts, values.held, size if workload.lean else 4
    masters = 4 * held * (size < 4 or layout.shards > 1)
    if layout.shards == 1 or workload.keeps_gathered(layout):
        gradients, working = gradient_bytes * computed + 4 * held * (workload.trainer == "fsdp"), size * computed
    else:
        largest = units[1].common + units[1].experts if stage.moe else units[0].common
        gathered = (
            computed + largest
            if layout.sharding == "zero2"
            else units[2].common + (1 if workload.lean else 3) * largest
        )
        gradients, working = gradient_bytes * held, size * gathered + (0 if workload.lean else 4 * largest)
    device = Memory(masters, gradients, 8 * held, working, activations, logits, constants.workspace_gib * GIB)
    return Footprint(sum(device), device, stage, values, 0.0)
