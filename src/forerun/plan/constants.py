"""The model's named constants: what each means, what is expected of it before any fit, and the fitted values."""

import json
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

FITTED_FILE = Path(__file__).with_name("fitted.json")


class Constants(NamedTuple):
    """Of time. The defaults are the priors. In a fit, each is an array with a value for each row."""

    slowdown: Any = 1.0  # of the whole step; 1 except in a calibration
    # Arithmetic.
    matmul_efficiency: Any = 0.9  # sustained, over the best single product
    power_exponent: Any = 0.5  # rate ~ (watts for each peak FLOP/s) ** this
    fp8_efficiency: Any = 1.0
    fp4_efficiency: Any = 0.9
    tail_waves: Any = 0.1  # of tiles, idle at the end of each product
    attention_efficiency: Any = 0.6  # over the sustained matmul rate
    ported_attention: Any = 0.75  # of that, with kernels for an older GPU
    ring_imbalance: Any = 0.25  # added to attention that goes round a ring
    # Memory traffic, in passes over the data.
    operand_passes: Any = 0.25  # what a product's arithmetic does not hide
    cast_passes: Any = 2.0
    pointwise_passes: Any = 5.0
    composed_passes: Any = 1.6  # times that, without fused RMSNorm, rotation and SwiGLU
    score_passes: Any = 12.0
    routing_passes: Any = 10.0
    logit_passes: Any = 8.0
    accumulation_passes: Any = 0.6  # over the gradients, which most trainers add up inside the product
    update_passes: Any = 3.0
    tuned_fusion: Any = 0.6  # of the passes, where kernels are fused or compiled
    # The host.
    block_launch_ms: Any = 1.2
    expert_launch_ms: Any = 4.0
    # Communication: the share that computing does not hide, and what slows it.
    tensor_exposed: Any = 1.0
    tensor_wait: Any = 0.1  # of computing, as tensor ranks wait for the slowest in every block
    expert_exposed: Any = 0.8
    sharding_exposed: Any = 0.15
    gradient_exposed: Any = 0.4
    tuned_overlap: Any = 0.5  # of those shares, in the accelerator maker's own stack
    data_slowdown: Any = 1.2  # of data-parallel collectives, which run beside kernels
    idle_rails: Any = 0.25  # sharding between nodes is slower by (a node's NICs that it could use) ** this
    early_sharding_slowdown: Any = 1.0
    bubble_factor: Any = 1.0
    jitter_per_doubling: Any = 0.01


class MemoryConstants(NamedTuple):
    """Of other trainers. Forerun's own memory is counted."""

    activation_factor: float = 1.0
    eager_activation_factor: float = 1.5  # of Llama-style models before Hopper, without fused kernels
    score_bytes: float = 5.0  # for each query-key pair without FlashAttention (arXiv 2205.05198)
    fused_logit_bytes: float = 4.0
    plain_logit_bytes: float = 10.0
    gathered_logit_bytes: float = 14.0
    workspace_gib: float = 1.0
    usable_share: float = 0.95


class Fitted(NamedTuple):
    time: Constants
    memory: MemoryConstants
    spreads: dict[str, float]  # of log(measured / predicted), which holds 80% of left-out rows
    seen: dict[str, Any]  # the extent of the published runs


# Forerun's eager FP32 path on one machine, set from timed steps of eleven small shapes. No published run enters them.
CPU = Constants(
    matmul_efficiency=0.7,
    attention_efficiency=0.26,
    pointwise_passes=4.0,
    routing_passes=15.0,
    logit_passes=60.0,
    update_passes=5.0,
    block_launch_ms=2.0,
    expert_launch_ms=12.0,
    tensor_exposed=1.0,
    expert_exposed=1.0,
    sharding_exposed=1.0,
    gradient_exposed=0.7,
    jitter_per_doubling=0.08,
)


@cache
def fitted() -> Fitted:
    stored = json.loads(FITTED_FILE.read_bytes())
    return Fitted(Constants(**stored["time"]), MemoryConstants(**stored["memory"]), stored["spreads"], stored["seen"])
