"""The learning rate as a function of progress alone, so that a resumed run cannot get it wrong."""

import math

from forerun.job.resolved import ResolvedTrain


def learning_rate(
    settings: ResolvedTrain, step: int, position: float | None = None, length: float | None = None
) -> float:
    """A linear warm-up, then the schedule. A decay would reach `min_lr` one step after the last. Steps count from 1.

    DiLoCo workers decay by their shared progress: `position` of `length`, in steps of the present size.
    """
    position = position or step
    length = length or settings.steps
    steps_left = max(length + 1 - position, 0)
    start_step, start_height = _start_of_decay(settings, step)
    height = start_height
    if settings.lr_schedule == "wsd":
        decay_steps = min(settings.decay_fraction * length, max(length - start_step, 0))
        height *= min(steps_left / (decay_steps + 1), 1)
    elif settings.lr_schedule == "cosine":
        decay_steps = max(length - max(settings.warmup_steps, start_step), 0)
        # What is left of the arc at the starting height is stretched over the steps that are left.
        start_angle = math.asin(math.sqrt(start_height))
        height = math.sin(start_angle * min(steps_left / (decay_steps + 1), 1)) ** 2
    warming = step / settings.warmup_steps if settings.warmup_steps else 1.0
    return min(settings.lr * warming, settings.min_lr + (settings.lr - settings.min_lr) * height)


def _start_of_decay(settings: ResolvedTrain, step: int) -> tuple[int, float]:
    """The step from which the schedule runs, and its height there, from 0 at `min_lr` to 1 at `lr`."""
    if settings.inherited_step is None or settings.inherited_lr_ratio is None or step < settings.inherited_step:
        return 0, 1.0
    if settings.lr <= settings.min_lr:
        return settings.inherited_step, 1.0
    height = (settings.inherited_lr_ratio * settings.lr - settings.min_lr) / (settings.lr - settings.min_lr)
    return settings.inherited_step, max(height, 0.0)


def continue_from(settings: ResolvedTrain, step: int, lr: float) -> dict[str, float]:
    """The `[train]` keys with which any schedule, of any length, continues from `lr` at `step`."""
    return {"inherited_step": step, "inherited_lr_ratio": min(1.0, float(f"{lr / settings.lr:.6g}"))}
