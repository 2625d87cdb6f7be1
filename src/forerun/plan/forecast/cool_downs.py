"""How a share of a job's compute is split between the start of its own run and cool-downs from that start."""

import math
from typing import NamedTuple

from forerun.job.resolved import ResolvedTrain

BRANCH_POINTS = (1.0, 0.5, 0.25)  # as shares of the start
_COOL_DOWN_SHARE = 0.15  # of the steps before it
_MIN_START_STEPS = 32
_MIN_START_WARMUPS = 2
COOL_DOWN_DECAY_FRACTION = _COOL_DOWN_SHARE / (1 + _COOL_DOWN_SHARE)


class CoolDown(NamedTuple):
    branch_step: int
    last_step: int


def design_cool_downs(train: ResolvedTrain, share: float, narrower_size: float) -> list[CoolDown]:
    """The longest comes first, and the start ends where it branches. There are none if the start would be too short.

    The share also pays for a model of `narrower_size` times the FLOPs per token, on the steps of the shortest.
    """
    for start_steps in range(_estimate_start_steps(train.steps * share, narrower_size), 0, -1):
        branch_steps = [math.ceil(point * start_steps) for point in BRANCH_POINTS]
        cool_downs = [CoolDown(step, step + math.ceil(_COOL_DOWN_SHARE * step)) for step in branch_steps]
        cooling_steps = sum(last_step - branch_step for branch_step, last_step in cool_downs)
        if start_steps + cooling_steps + narrower_size * cool_downs[-1].last_step <= share * train.steps:
            return cool_downs if is_long_enough(start_steps, train) else []
    return []


def is_long_enough(steps: int, train: ResolvedTrain) -> bool:
    """Whether this many steps with the job's own batch size and warm-up say anything about its end."""
    return steps >= max(_MIN_START_STEPS, _MIN_START_WARMUPS * train.warmup_steps)


def _estimate_start_steps(total_steps: float, narrower_size: float) -> int:
    """Before rounding the cool-downs up to whole steps."""
    narrower_share = narrower_size * BRANCH_POINTS[-1] * (1 + _COOL_DOWN_SHARE)
    return int(total_steps / (1 + _COOL_DOWN_SHARE * sum(BRANCH_POINTS) + narrower_share))


def has_decay(train: ResolvedTrain) -> bool:
    return train.lr_schedule == "cosine" or (train.lr_schedule == "wsd" and train.decay_fraction > 0)
