"""How BF16 state changes the device memory that `memory` counts for FP32 state."""

from forerun.arch.memory import MAX_LEAVING_GRADIENT_BYTES, UPDATE_CHUNK_VALUES, logits_chunk_rows
from forerun.job.layout import Layout
from forerun.plan.step.memory import StateMemory, TransientMemory
from forerun.plan.step.rank_share import ParamCounts, RankBlocks, Units, expert_shards
from forerun.plan.step.workload import Workload

_WIDENED_BYTES = 16  # FP32 copies of a chunk's weights, gradients and moments


def _copied_values(workload: Workload, layout: Layout, stage: RankBlocks, values: ParamCounts, table: float) -> float:
    """Those of the weights that get a lasting copy, if their masters are not in the compute precision."""
    if layout.shards > 1:
        return values.experts if expert_shards(workload, layout) == 1 else 0.0
    tables = 1 if stage.first and stage.last and workload.shape.tied else stage.first + stage.last
    return values.common + values.experts - tables * table


def narrowed_state(
    wide: StateMemory,
    workload: Workload,
    on_cpu: bool,
    layout: Layout,
    stage: RankBlocks,
    values: ParamCounts,
    units: Units,
) -> StateMemory:
    table = units[2].common
    is_offloaded = layout.offload != "none"
    update = wide.update
    if is_offloaded:  # which streams the state through the device
        update *= values.host_bytes / (2 * values.state_bytes)
    has_bf16_kernel = workload.compiled and not (on_cpu or workload.fp16 or values.gathered)
    if not has_bf16_kernel:
        update += _WIDENED_BYTES * min(values.held, UPDATE_CHUNK_VALUES["cpu" if on_cpu else "cuda"])
    if is_offloaded:
        leaving_bytes = max(MAX_LEAVING_GRADIENT_BYTES, workload.value_bytes * table)
        return wide._replace(gradients=min(wide.gradients, leaving_bytes), update=update)

    working = wide.working
    copy_bytes = workload.value_bytes * _copied_values(workload, layout, stage, values, table)
    if values.computed_master_bytes:
        working -= copy_bytes
    elif workload.value_bytes == 4:
        working += copy_bytes
    if layout.shards > 1 and layout.sharding == "zero1" and not on_cpu:  # the whole gradients stay in FP32
        working += wide.gradients - values.master_bytes
    return wide._replace(weights=values.master_bytes, gradients=values.master_bytes, working=working, update=update)


def narrowed_transient(
    wide: TransientMemory, workload: Workload, layout: Layout, units: Units, micro_batch: int
) -> TransientMemory:
    """On a GPU, a BF16 head's gradient of a single chunk needs no FP32 sum, and is made once the logits are gone."""
    tokens = micro_batch * workload.seq_len / layout.cp
    is_one_chunk = tokens <= logits_chunk_rows(workload.shape.vocab, for_gpu_backward=True)
    has_bf16_head = not (workload.fp16 or workload.shape.lora) and layout.shards == 1
    if not (wide.logits and is_one_chunk and has_bf16_head):
        return wide
    table = units[2].common
    logits = tokens * workload.shape.vocab / layout.tp
    return wide._replace(logits=wide.logits - 4 * table - workload.value_bytes * min(logits, table))
