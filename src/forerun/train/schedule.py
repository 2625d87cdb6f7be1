"""The learning rate as a function of the step alone, so that a resumed run cannot get it wrong."""

from forerun.job.resolved import ResolvedTrain


def learning_rate(settings: ResolvedTrain, step: int) -> float:
    """Linear warm-up, a plateau, and a linear decay that would reach zero one step after the last. Steps are from 1."""
    warming = step / settings.warmup_steps if settings.warmup_steps else 1.0
    decaying = (settings.steps + 1 - step) / (settings.decay_fraction * settings.steps + 1)
    return settings.lr * min(warming, 1.0, decaying)
