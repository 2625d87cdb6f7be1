"""Extrapolate from the job's own model on fewer tokens, along the curve of a trigram model."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from forerun.plan.forecast.constants import LengthConstants
from forerun.plan.forecast.job_size import Size
from forerun.plan.forecast.loss_models import FULL_COPYING_SCORE, LossModel, Trial, UnseenOutcome, fading
from forerun.plan.forecast.repetition import Repetition
from forerun.plan.forecast.trigram_baseline import TrigramBaseline

# These are assumed. The fitted constants are in `LengthConstants`.
_REFERENCE_WIDTH = 64
_SLOPE_DECAY = 0.3  # for each factor of e in tokens
_WIDTH_EXPONENT = 0.45  # the loss that a wider model would remove falls with this power of the width
_WIDTH_ERROR = 0.02  # for each factor of e in width, where only one other width was tried
_MAX_COPYING_GAIN = 0.3  # more comes from lists and tables, which a small model does not learn to copy at once
# On short sequences of source code, a transformer gains nearly twice as much from copying as the trigram model.
_MAX_COPYING_GAIN_RATIO = 2.0
# Favouring recent tokens alone does not reach the first score. By the second, induction heads have formed.
_FIRST_COPYING_SCORE = 0.1
_FORMED_COPYING_SCORE = 0.6


@dataclass(frozen=True)
class LengthLadder(LossModel):
    """The trials are whole runs, or cool-downs from the start of the job's own run."""

    baseline: TrigramBaseline
    constants: LengthConstants
    narrower: Trial | None = None

    @property
    def method(self) -> str:
        trials = "the job's own model on fewer tokens"
        if self.trials[0].is_cool_down:
            trials = "cool-downs from the start of the job's own run"
        return f"{trials}, continued along a trigram model's curve"

    @property
    def usual_error(self) -> float:
        return self.constants.usual_error

    def comparable_loss(self, trial: Trial) -> float:
        return trial.loss * math.exp(-self.constants.decay_gain * trial.missing_decay)

    def curve(self, size: Size, tokens: float) -> float:
        return self._expected(size, tokens) + self._excess_at(size, tokens) + self._of_width(size)

    def on_dataset(self, repetition: Repetition, baseline: TrigramBaseline) -> Self:
        """The model of another dataset, whose trials would be as far from their baseline."""
        other = replace(self, repetition=repetition, baseline=baseline, narrower=None)
        trials = []
        for trial in self.trials:
            change = other._expected(trial.size, trial.tokens) - self._expected(trial.size, trial.tokens)
            trials.append(trial._replace(loss=trial.loss * math.exp(change)))
        return replace(other, trials=trials)

    def risks(self, size: Size, tokens: float) -> dict[str, float]:
        width_distance = abs(math.log(size.hidden / self.trials[0].size.hidden))
        return super().risks(size, tokens) | {"The trials were of other widths": _WIDTH_ERROR * width_distance}

    def unseen_outcomes(self, size: Size, tokens: float) -> list[UnseenOutcome]:
        """Nothing that a trial measures tells when induction heads will form, so that moment is not guessed."""
        largest = self.trials[0]
        formed = np.interp(largest.copying_score or 0.0, [_FIRST_COPYING_SCORE, _FORMED_COPYING_SCORE], [0, 1])
        doublings = min(max(math.log2(tokens / largest.tokens), 0), 1)
        possible = _MAX_COPYING_GAIN_RATIO * self._copying_gain * (1 - float(formed)) * doublings
        expected = min(possible, self._expected_copying_drop(self._distance(size, tokens)))
        copying = UnseenOutcome(
            below=possible - expected,
            above=expected,
            doubt="The largest trial has not finished learning to copy from its context. If the job does, its loss "
            f"may be up to {-math.expm1(expected - possible):.0%} lower. A larger budget may show it.",
        )
        return [*super().unseen_outcomes(size, tokens), copying]

    @property
    def _copying_gain(self) -> float:
        return min(self.baseline.copying_gain, _MAX_COPYING_GAIN)

    def _expected_copying_drop(self, distance: float) -> float:
        score_left = max(0.0, FULL_COPYING_SCORE - (self.trials[0].copying_score or 0.0))
        return self.constants.copying_weight * self._copying_gain * score_left * fading(max(distance, 0), 1.0)

    def _trigram_log_loss(self, size: Size, tokens: float) -> float:
        repetition = self.repetition
        log_loss = self.baseline.log_loss(repetition.unique_tokens(tokens))
        for source in repetition.repeated(tokens):
            log_epochs = math.log(repetition.effective_epochs(source, size.params, tokens))
            gain = self.baseline.gain_beyond(repetition.unique_tokens(source.epoch_tokens), log_epochs)
            log_loss -= source.validation * gain
        return log_loss

    def _expected(self, size: Size, tokens: float) -> float:
        """The log loss that the dataset and the model's size alone would give, apart from a constant."""
        constants = self.constants
        steady_gain = constants.steady_gain + constants.gain_per_width * math.log(size.hidden / _REFERENCE_WIDTH)
        return (
            constants.trigram_weight * self._trigram_log_loss(size, tokens)
            - steady_gain * math.log(self.repetition.effective_tokens(size.params, tokens))
            + self.repetition.overfitting(size.params, tokens)
        )

    @cached_property
    def _excesses(self) -> list[float]:
        """How far each trial's log loss is above the expected one."""
        return [
            math.log(self.comparable_loss(trial)) - self._expected(trial.size, trial.tokens) for trial in self.trials
        ]

    def _distance(self, size: Size, tokens: float, trial: Trial | None = None) -> float:
        """The log of the ratio of effective tokens to the trial's, by default the largest."""
        trial = trial or self.trials[0]
        trial_tokens = self.repetition.effective_tokens(trial.size.params, trial.tokens)
        return math.log(self.repetition.effective_tokens(size.params, tokens) / trial_tokens)

    def _excess_at(self, size: Size, tokens: float) -> float:
        largest, second = self.trials[:2]
        excesses = self._excesses
        if tokens <= largest.tokens:
            log_tokens = [math.log(trial.tokens) for trial in self.trials]
            return float(np.interp(math.log(tokens), log_tokens[::-1], excesses[::-1]))
        score_change = (largest.copying_score or 0.0) - (second.copying_score or 0.0)
        from_copying = self.constants.copying_weight * self._copying_gain * score_change
        slope = (excesses[0] - excesses[1] + from_copying) / math.log(largest.tokens / second.tokens)
        distance = self._distance(size, tokens)
        from_slope = self.constants.slope_weight * slope * fading(distance, _SLOPE_DECAY)
        return excesses[0] + from_slope - self._expected_copying_drop(distance)

    def _of_width(self, size: Size) -> float:
        """Shift the curve of another width, so that at the narrower trial's length it has the gap that was measured."""
        own = self.trials[0].size
        narrower = self.narrower
        if narrower is None or own.hidden in (size.hidden, narrower.size.hidden):
            return 0.0
        measured = max(0, math.log(self.comparable_loss(narrower) / self.loss(own, narrower.tokens)))
        wanted, tried = (math.pow(other.hidden / own.hidden, -_WIDTH_EXPONENT) - 1 for other in (size, narrower.size))
        return measured * wanted / tried - self._expected(size, narrower.tokens) + self._expected(own, narrower.tokens)
