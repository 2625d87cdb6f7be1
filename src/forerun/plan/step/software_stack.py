"""The software stack assumed for a run. Tables do not state it, so it is inferred from hardware, date and size."""

import math
from typing import NamedTuple

from forerun.job.shape import departures_of
from forerun.plan.hardware import Hardware
from forerun.plan.step.workload import Workload

# Assumed: a compiled block has a third of the kernels that an eager one has.
_COMPILED_LAUNCHES = 1 / 3
# Assumed: a CUDA graph starts a kernel in a fifth of the time that the host takes.
_GRAPH_LAUNCHES = 1 / 5


class SoftwareStack(NamedTuple):
    """Most fields are degrees between 0 and 1."""

    power: float  # share of the best 16-bit matmul's rate that the power limit sustains
    tuned: float  # the accelerator maker's own stack, which overlaps its collectives
    fused: float  # pointwise work is compiled or fused
    ported: float  # attention kernels were written for an older GPU
    composed: float  # RMSNorm, RoPE and SwiGLU are chains of small kernels
    early: float  # from before FlashAttention, when sharded weights were not prefetched
    launches: float  # kernels that the host starts, against an eager trainer
    overlaps: float  # 0 on a CPU, which does one thing at a time
    doublings: float  # log2 of the number of ranks


def tuned_degree(workload: Workload, hardware: Hardware, ranks: int) -> float:
    """FP8 and FP4 need the vendor's libraries. In 16 bits, larger runs are assumed to be better tuned."""
    if hardware.compiles_steps:
        return 1.0
    if workload.trainer != "megatron" or not hardware.is_recent:
        return 0.0
    return 1.0 if workload.precision in ("fp8", "fp4") else min(1.0, max(0.0, math.log2(ranks / 8) / 5))


def stack_of(
    workload: Workload, hardware: Hardware, ranks: int, untuned: bool = False, suits_graphs: bool = True
) -> SoftwareStack:
    tuned = 0.0 if untuned else tuned_degree(workload, hardware, ranks)
    compiled = workload.own and workload.compiled and not hardware.is_cpu
    fused = max(tuned, compiled or (workload.own and hardware.is_cpu))
    launches = 0.0 if hardware.compiles_steps else _COMPILED_LAUNCHES if compiled else 1.0
    # A run that takes too much memory for a graph is taken to have kernels long enough to hide their launches.
    may_capture = workload.own and ranks == 1 and suits_graphs and not hardware.is_cpu
    if may_capture and workload.cuda_graphs and not workload.loops_over_experts(hardware.has_grouped_matmul):
        launches *= _GRAPH_LAUNCHES
    return SoftwareStack(
        power=hardware.sustained_share,
        tuned=tuned,
        fused=fused,
        ported=(1 - tuned) * (hardware.accelerator.family in ("hopper", "blackwell")),
        composed=(1 - fused) * (not departures_of(workload.shape).plain_mlp),
        early=float(not workload.flash_attention),
        launches=launches,
        overlaps=float(not hardware.is_cpu),
        doublings=math.log2(ranks),
    )
