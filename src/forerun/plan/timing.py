"""The time of a step, from its work and the constants. Plain arithmetic, on floats or on arrays of rows."""

from typing import Any, NamedTuple

from forerun.plan.constants import Constants
from forerun.plan.kernels import Kernels
from forerun.plan.traffic import DataTraffic, HostTraffic

_BACKWARD_SHARE = 2 / 3


class Work(NamedTuple):
    """Of the slowest rank of the pipeline."""

    kernels: Kernels  # of a micro-batch
    data: DataTraffic
    host: HostTraffic
    micro_batches: float
    redone_attention: float
    redone_pointwise: float
    ring_share: float  # of attention's keys that come from other ranks
    bubble: float  # in micro-batches
    sends: float  # seconds, each micro-batch
    update: float  # seconds of one pass over the state
    update_matmul: float
    power: float  # watts for each peak FLOP/s, against the family's usual part
    tuned: float  # 1 for the accelerator maker's own stack
    fused: float  # 1 where pointwise work is compiled or fused
    early: float  # 1 before FlashAttention
    doublings: float  # of the ranks
    launches: float  # 0 where a compiler runs the whole step
    overlaps: float  # 0 on a CPU, which does one thing at a time


class StepSeconds(NamedTuple):
    matmul: Any
    fp8_matmul: Any
    attention: Any
    memory_bound: Any
    recompute: Any
    launch: Any
    bubble: Any
    tp: Any
    cp: Any
    ep: Any
    pp: Any
    dp: Any
    offload: Any
    optimizer: Any
    jitter: Any


def _beyond(seconds: Any, cover: Any, overlaps: Any) -> Any:
    """What shows of work that runs beside `cover`: a maximum with a rounded corner, since neither runs evenly."""
    return overlaps * ((seconds**4 + cover**4) ** 0.25 - cover) + (1 - overlaps) * seconds


def step_seconds(work: Work, c: Constants) -> StepSeconds:
    k, data, host, overlaps = work.kernels, work.data, work.host, work.overlaps
    efficiency = c.matmul_efficiency * work.power**c.power_exponent
    fusion, shown = c.tuned_fusion**work.fused, c.tuned_overlap**work.tuned
    matmul = k.matmul / efficiency + k.operands * c.operand_passes
    narrow = (k.fp8_matmul / c.fp8_efficiency + k.fp4_matmul / c.fp4_efficiency) / efficiency
    narrow = narrow + k.casts * c.cast_passes * fusion
    attention = k.attention * (1 + c.ring_imbalance * work.ring_share) / (efficiency * c.attention_efficiency)
    attention = attention / c.tuned_attention**work.tuned + k.scores * c.score_passes
    pointwise = k.pointwise * c.pointwise_passes * fusion + k.routing * c.routing_passes
    memory_bound = pointwise + (k.logits * c.logit_passes + k.accumulation * c.accumulation_passes) * fusion
    recompute = (matmul + narrow) * k.redone_flops / k.flops
    recompute = recompute + (0.3 * attention * work.redone_attention + pointwise * work.redone_pointwise / 3)
    tp, cp, ep = k.tensor * c.tensor_exposed * shown, k.context * c.context_exposed * shown, k.expert * c.expert_exposed
    busy = matmul + narrow + attention + memory_bound + recompute + tp + cp + ep
    launches = work.launches * 1e-3 * (k.blocks * c.block_launch_ms + k.expert_blocks * c.expert_launch_ms)
    launch = _beyond(launches, busy, overlaps)
    busy = busy + launch

    each, once, backward = data.each * c.data_slowdown, data.once * c.data_slowdown, _BACKWARD_SHARE * busy
    sharding = _partly(each * c.early_sharding_slowdown**work.early, busy, c.sharding_exposed * shown)
    gradients = _partly(once, busy, c.gradient_exposed * shown)
    pp, count = work.sends * c.pipeline_exposed * shown, work.micro_batches
    update = work.update * c.update_passes + work.update_matmul / efficiency + data.update
    offload = 0.0
    if host is not NO_HOST_TRAFFIC:
        links = _beyond(host.gradients + host.parked, backward, overlaps) + _beyond(host.parked, busy / 3, overlaps)
        offload = count * (links + _beyond(host.sums, busy, overlaps)) + _beyond(host.update, update, overlaps)
    bubble = work.bubble * c.bubble_factor * (busy + pp + sharding)
    dp = count * sharding + gradients
    jitter = (count * (busy + pp) + bubble + dp + update) * c.jitter_per_doubling * work.doublings
    s, n = c.slowdown, c.slowdown * count
    return StepSeconds(
        *(n * matmul, n * narrow, n * attention, n * memory_bound, n * recompute, n * launch, s * bubble),
        *(n * tp, n * cp, n * ep, n * pp, s * dp, s * offload, s * update, s * jitter),
    )


def _partly(seconds: Any, cover: Any, exposed_share: Any) -> Any:
    """A share always shows. The rest shows once it outlasts its cover."""
    return exposed_share * seconds + _beyond(seconds, cover, 1) * abs(1 - exposed_share)


NO_HOST_TRAFFIC = HostTraffic()
