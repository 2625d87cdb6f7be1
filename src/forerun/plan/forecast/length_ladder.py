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
_SLOPE_DECAY = 0.3  # for each factor of e in tokens
_WIDTH_EXPONENT = 0.45  # the loss that a wider model would remove falls with this power of the width
_WIDTH_ERROR = 0.02  # for each factor of e in width, where only one other width was tried
_MAX_COPYING_GAIN = 0.3  # more comes from lists and tables, which a small model does not learn to copy at once
# On short sequences of source code, a transformer gains nearly twice as much from copying as the trigram model.
_MAX_COPYING_GAIN_RATIO = 2.0
_FIRST_COPYING_SCORE = 0.1  # favouring recent tokens alone does not reach it
_SUDDEN_SCORE_RISE = 0.2  # between two trials, while induction heads form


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

    def curve(self, size: Size, tokens: float) -> float:
        return self._expected(size, tokens) + self._excess_at(size, tokens) + self._of_width(size, tokens)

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
        doublings = min(max(math.log2(tokens / largest.tokens), 0), 1)
        gain = _MAX_COPYING_GAIN_RATIO * min(self.baseline.copying_gain, _MAX_COPYING_GAIN)
        drop = gain * self._unlearned_copying * doublings
        doubt = (
            "The trials have not finished learning to copy from their context. If the job does, its loss may be up to "
            f"{-math.expm1(-drop):.0%} lower. A larger budget may show it."
        )
        return [*super().unseen_outcomes(size, tokens), UnseenOutcome(drop, 0.0, doubt)]

    @property
    def _unlearned_copying(self) -> float:
        """The share of the gain from copying that may be still to come. A score that has stopped rising leaves none."""
        score, earlier_score = (trial.copying_score or 0.0 for trial in self.trials[:2])
        has_not_begun = float(np.interp(score, [_FIRST_COPYING_SCORE, 2 * _FIRST_COPYING_SCORE], [1, 0]))
        is_rising = float(np.interp(score - earlier_score, [0, _SUDDEN_SCORE_RISE], [0, 1]))
        return max(has_not_begun, is_rising * (1 - score / FULL_COPYING_SCORE))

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
        from_dataset = self.constants.trigram_weight * self._trigram_log_loss(size, tokens)
        return from_dataset + self.repetition.overfitting(size.params, tokens)

    @cached_property
    def _excesses(self) -> list[float]:
        """How far each trial's log loss is above the expected one."""
        return [math.log(trial.loss) - self._expected(trial.size, trial.tokens) for trial in self.trials]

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
        constants = self.constants
        measured_slope = (excesses[0] - excesses[1]) / math.log(largest.tokens / second.tokens)
        gain = constants.gain_per_copying_score * (largest.copying_score or 0.0)
        slope = constants.slope_weight * measured_slope - gain
        return excesses[0] + slope * fading(self._distance(size, tokens), _SLOPE_DECAY)

    def _of_width(self, size: Size, tokens: float) -> float:
        """Shift the curve of another width, so that at the narrower trial's length it has the gap that was measured.

        A wider model then pulls further ahead.
        """
        own = self.trials[0].size
        narrower = self.narrower
        if narrower is None or own.hidden in (size.hidden, narrower.size.hidden):
            return 0.0
        measured = max(0, math.log(narrower.loss / self.loss(own, narrower.tokens)))
        wanted, tried = (math.pow(other.hidden / own.hidden, -_WIDTH_EXPONENT) - 1 for other in (size, narrower.size))
        expected = self._expected(size, narrower.tokens) - self._expected(own, narrower.tokens)
        growth = self.constants.width_gap_growth * self._distance(size, tokens, narrower)
        return measured * wanted / tried - expected - growth * math.log(size.hidden / own.hidden)
