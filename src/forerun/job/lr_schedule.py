"""The learning rate as a function of progress alone, so that a resumed run cannot get it wrong."""

import math

from forerun.job.resolved import ResolvedTrain


def learning_rate(
    settings: ResolvedTrain, step: int, position: float | None = None, length: float | None = None
) -> float:
    """A linear warm-up, then the schedule. A decay would reach `min_lr` one step after the last. Steps count from 1.

    DiLoCo workers decay by their shared progress: `position` of `length`, in steps of the present size.
    """
    position, length = position or step, length or settings.steps
    steps_left, decayed = max(length + 1 - position, 0), 1.0
    if settings.lr_schedule == "wsd":
        decayed = min(steps_left / (settings.decay_fraction * length + 1), 1)
    elif settings.lr_schedule == "cosine":
        decayed = math.sin(math.pi / 2 * min(steps_left / (max(length - settings.warmup_steps, 0) + 1), 1)) ** 2
    warming = step / settings.warmup_steps if settings.warmup_steps else 1.0
    return min(settings.lr * warming, settings.min_lr + (settings.lr - settings.min_lr) * decayed)


def decay_fraction_from(settings: ResolvedTrain, step: int, lr: float, steps: int) -> float:
    """The `decay_fraction` with which a wsd schedule of `steps` passes through `lr` at `step`."""
    height = 1.0 if lr >= settings.lr else max(lr - settings.min_lr, 1e-9 * lr) / (settings.lr - settings.min_lr)
    return min(1.0, float(f"{((steps + 1 - step) / height - 1) / steps:.6g}"))
