"""Which trials a share of a job's compute buys. Sizes and lengths are fractions of the job's own."""

import math
from typing import Literal, NamedTuple

Method = Literal["length", "size", "fine-tuning"]
Role = Literal["ladder", "narrower", "tuning"]

# From here on, smaller models that train as long for their size are past the sudden gains of early training.
SIZE_LADDER_TOKENS = 100_000_000
LR_STEP, BATCH_STEP = 3.0, 2.0
_TUNING_FACTORS = ((1.0, 1.0), (LR_STEP, 1.0), (1 / LR_STEP, 1.0), (1.0, BATCH_STEP), (1.0, 1 / BATCH_STEP))
# Each rung has a weight in the budget, and its tokens per parameter against the job's.
_SIZE_RUNGS = ((45, 1.0), (12, 1.0), (3, 1.0), (1, 1.0), (6, 4.0), (6, 0.25), (1.5, 4.0), (1.5, 0.25))
_LENGTH_RUNGS = ((45, 1.0), (12, 1.0), (3.5, 1.0))
_TUNED_RUNG, _NARROWER_SIZE = 2, 0.3


class TrialDesign(NamedTuple):
    role: Role
    size: float  # in FLOPs per token
    compute: float
    # Of the default learning rate and batch size. None keeps the job's own.
    factors: tuple[float, float] | None = None


def design_trials(method: Method, share: float, tunes: bool, has_defaults: bool) -> list[TrialDesign]:
    """A job that `has_defaults` for its learning rate and batch size needs no separate trial of them."""
    rungs = _SIZE_RUNGS if method == "size" else _LENGTH_RUNGS
    tuned_weight, narrower_weight = rungs[_TUNED_RUNG][0], rungs[1][0] * _NARROWER_SIZE * (method == "length")
    factors = _TUNING_FACTORS[has_defaults:] if tunes else ()
    unit = share / (sum(weight for weight, _ in rungs) + tuned_weight * len(factors) + narrower_weight)
    trials = [
        TrialDesign("ladder", min(1.0, math.sqrt(weight * unit / ratio)) if method == "size" else 1.0, weight * unit)
        for weight, ratio in rungs
    ]
    tuning = [trials[_TUNED_RUNG]._replace(role="tuning", factors=pair) for pair in factors]
    narrower = [TrialDesign("narrower", _NARROWER_SIZE, narrower_weight * unit)] if narrower_weight else []
    return trials + narrower + tuning


def tuned_rung(trials: list[TrialDesign]) -> TrialDesign:
    """The rung of the ladder that has the size and length of the tuning trials."""
    return trials[_TUNED_RUNG]
