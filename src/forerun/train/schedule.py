"""The learning rate as a function of progress alone, so that a resumed run cannot get it wrong."""

from forerun.job.resolved import ResolvedTrain


def learning_rate(
    settings: ResolvedTrain, step: int, position: float | None = None, length: float | None = None
) -> float:
    """Linear warm-up, a plateau, and a linear decay that would reach zero one step after the last. Steps are from 1.

    DiLoCo workers decay by their shared progress: `position` of `length`, in steps of the present size.
    """
    position, length = position or step, length or settings.steps
    warming = step / settings.warmup_steps if settings.warmup_steps else 1.0
    decaying = max(length + 1 - position, 0) / (settings.decay_fraction * length + 1)
    return settings.lr * min(warming, 1.0, decaying)
