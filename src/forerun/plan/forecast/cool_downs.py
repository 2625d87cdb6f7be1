"""How a share of a job's compute is split between the start of its own run and cool-downs from that start."""

import math
from typing import NamedTuple

from forerun.job.resolved import ResolvedTrain

_BRANCH_POINTS = (1.0, 0.5, 0.25)  # as shares of the start
_COOL_DOWN_SHARE = 0.15  # of the steps before it
_MIN_START_STEPS = 32
_MIN_START_WARMUPS = 2
_LONG_DECAY_FRACTION = 0.7  # a longer decay gains no more


class CoolDown(NamedTuple):
    branch_step: int
    last_step: int


def design_cool_downs(train: ResolvedTrain, share: float, narrower_size: float) -> list[CoolDown]:
    """The longest comes first, and the start ends where it branches. There are none if the start would be too short.

    The share also pays for a model of `narrower_size` times the FLOPs per token, on the steps of the shortest.
    """
    for start_steps in range(_estimate_start_steps(train.steps * share, narrower_size), 0, -1):
        branch_steps = [math.ceil(point * start_steps) for point in _BRANCH_POINTS]
        cool_downs = [CoolDown(step, step + math.ceil(_COOL_DOWN_SHARE * step)) for step in branch_steps]
        cooling_steps = sum(last_step - branch_step for branch_step, last_step in cool_downs)
        if start_steps + cooling_steps + narrower_size * cool_downs[-1].last_step <= share * train.steps:
            is_long_enough = start_steps >= max(_MIN_START_STEPS, _MIN_START_WARMUPS * train.warmup_steps)
            return cool_downs if is_long_enough else []
    return []


def _estimate_start_steps(total_steps: float, narrower_size: float) -> int:
    """Before rounding the cool-downs up to whole steps."""
    narrower_share = narrower_size * _BRANCH_POINTS[-1] * (1 + _COOL_DOWN_SHARE)
    return int(total_steps / (1 + _COOL_DOWN_SHARE * sum(_BRANCH_POINTS) + narrower_share))


def decay_fraction_of(train: ResolvedTrain) -> float:
    """The share of the job's steps over which its learning rate decays, as far as that lowers its loss."""
    fractions = {"constant": 0.0, "wsd": train.decay_fraction, "cosine": 1.0}
    return min(fractions[train.lr_schedule], _LONG_DECAY_FRACTION)


def missing_decay(train: ResolvedTrain, cool_down: CoolDown) -> float:
    """How much more the job gains from its decay than the cool-down does. A decay over a whole run gains 1."""
    job_fraction = decay_fraction_of(train)
    if not job_fraction:
        return 0.0
    first_decayed_step = min(cool_down.branch_step, (1 - job_fraction) * train.steps)
    own_fraction = 1 - first_decayed_step / cool_down.last_step
    return (math.sqrt(job_fraction) - math.sqrt(own_fraction)) * (1 - train.min_lr / train.lr)
