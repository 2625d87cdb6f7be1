"""The constants of the step time model: their meanings, their priors and their fitted values."""

import json
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

FITTED_FILE = Path(__file__).with_name("fitted.json")


class Constants(NamedTuple):
    """In a fit, each is an array with a value for each row."""

    # Fitted to the published runs. The defaults are the priors.
    matmul_efficiency: Any = 0.9  # sustained, over the best single matmul
    attention_efficiency: Any = 0.6  # over the sustained matmul rate
    ported_attention: Any = 0.75  # of that, with kernels for an older GPU
    memory_efficiency: Any = 0.6  # of the rated bandwidth
    fusion: Any = 0.6  # share of pointwise passes that compiling leaves; chains of small kernels add as many
    expert_launch_ms: Any = 3.0  # of the host, for a block's router and dispatcher
    tensor_wait: Any = 0.1  # of computing, as tensor ranks wait for the slowest in every block
    gradient_exposed: Any = 0.4  # share of a step's gradient sum that backward does not hide
    tuned_overlap: Any = 0.5  # share of exposed traffic that is left in the accelerator maker's own stack
    jitter_per_doubling: Any = 0.01
    narrow_slowdown: Any = 1.0  # of FP8 and FP4 matmuls
    block_launch_ms: Any = 1.5  # about 150 eager operations, forward and backward, of 10 microseconds
    routing_passes: Any = 16.0  # of routed values over memory: in and out of two sorts and two sorts back, twice

    # Not fitted. Only a calibration moves them.
    slowdown: Any = 1.0  # of the whole step
    tensor_slowdown: Any = 1.0
    expert_slowdown: Any = 1.0
    data_slowdown: Any = 1.0
    bubble_slowdown: Any = 1.0
    # Gathers between nodes are slower by (a node's NICs that they could use) ** this: 0 with all busy, 1 with one.
    idle_rails: Any = 0.5
    sharding_exposed: Any = 0.1  # the first gathers and the last scatters have nothing to hide behind
    # Times that a value is read or written, forward and backward.
    pointwise_passes: Any = 5.0  # in and out; then in again, with its gradient in and out
    score_passes: Any = 12.0  # out, and in and out of mask, softmax and dropout, most of it twice
    logit_passes: Any = 6.0  # in and out of cast, softmax and gradient
    update_passes: Any = 3.0  # the norm's and clipping's, then the optimizer's in and out

    # Fitted to Forerun's own runs on a GPU. They apply to no other trainer.
    host_launch_us: Any = 20.0  # of the host, for a kernel: 10 in the dry run, and as much again assumed for a driver
    kernel_gap_us: Any = 2.0  # of the device, between two kernels
    # Its compiled blocks, relative to the constants above.
    compiled_memory_speedup: Any = 1.0  # from fewer passes over memory, at more of its bandwidth
    compiled_narrow_slowdown: Any = 1.0


FITTED = Constants._fields[: Constants._fields.index("slowdown")]
FITTED_TO_FORERUN = Constants._fields[Constants._fields.index("host_launch_us") :]


class FittedModel(NamedTuple):
    time: Constants
    spreads: dict[str, float]  # of log(measured / predicted), covering 80% of held-out runs
    seen: dict[str, Any]  # the extent of the published runs
    seen_in_forerun: dict[str, dict[str, Any]]  # that of Forerun's own runs, by accelerator

    @property
    def uncorrected_time(self) -> Constants:
        """The constants with Forerun's compiled kernels as fast as the published runs' kernels."""
        return self.time._replace(compiled_memory_speedup=1.0, compiled_narrow_slowdown=1.0)


# Forerun's eager FP32 path on one machine, set from timed steps of eleven small shapes. No published run enters them.
CPU = Constants(
    matmul_efficiency=0.7,
    attention_efficiency=0.26,
    memory_efficiency=0.6,
    block_launch_ms=2.0,
    expert_launch_ms=12.0,
    gradient_exposed=0.7,
    jitter_per_doubling=0.08,
    data_slowdown=1.2,
    sharding_exposed=1.0,
    pointwise_passes=2.4,
    routing_passes=9.0,
    logit_passes=36.0,
)


@cache
def fitted() -> FittedModel:
    stored = json.loads(FITTED_FILE.read_bytes())
    time = Constants(**stored["time"], **stored["forerun"]["time"])
    return FittedModel(time, stored["spreads"], stored["seen"], stored["forerun"]["seen"])
