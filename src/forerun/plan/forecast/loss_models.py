"""Three ways to extrapolate from trials to a job: for short pretraining, for long pretraining, and for fine-tuning.

Each gives a curve of log loss, which passes through the largest trial, and the error that is usual for it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from forerun.plan.forecast.design import LEAST_RUNG_TOKENS
from forerun.plan.forecast.job_size import Size
from forerun.plan.forecast.repetition import Repetition
from forerun.plan.forecast.scaling_law import UNRELIABLE_ERROR, Prediction, Run, ScalingLaw, fit_scaling_law, prediction
from forerun.plan.forecast.trigram_baseline import TrigramBaseline
from forerun.runs.ranking import typical_seed_noise

_USUAL_ERROR_WEIGHT, _DEGREES = 3, 8  # against one backtest
_REPETITION_ERROR_SHARE = 0.3
_MOST_COPYING_GAIN = 0.3  # more comes from lists and tables, which a small model does not learn to copy at once
# A trial's copying score when it begins to copy, which favouring recent tokens alone does not reach, and when it has.
_FIRST_COPYING_SCORE, _FULL_COPYING_SCORE = 0.1, 0.75
_COPYING_STEEPNESS = 2.5  # the odds of having learned it grow with this power of the tokens
# Half of the gain from copying has come after this many tokens, at the reference width and reward. The reward is the
# trigram model's gain from copying on the training set.
_REFERENCE_COPYING_TOKENS = 3.6e6
_REFERENCE_COPYING_WIDTH = 96
_REFERENCE_COPYING_REWARD = 0.12
_COPYING_REWARD_EXPONENT = 2.7
_MIN_COPYING_REWARD = 0.06
_MAX_COPYING_REWARD = 0.17
_MAX_COPYING_WIDTH = 192  # a wider model learns no sooner
# The trigram model understates what copying is worth. On short sequences of source code, a transformer gained 1.7 times
# as much, and learned as early as at twice the reward.
_MAX_COPYING_GAIN_RATIO = 2.0
_MAX_COPYING_REWARD_RATIO = 3.0
_USUAL_FINE_TUNING_DECAY = 0.1  # of the slope of the log loss, for each factor of e in tokens
_SETTLED_TOKENS = 10_000_000  # shorter runs are still learning to copy, and their curves bend
_ASSUMED_SIZE_ERROR = 0.06  # for each factor of e in FLOPs per token, where no other size was tried
_SIZE_ERROR = 0.02  # for each factor of e in width, where only one other width was tried


class Trial(NamedTuple):
    size: Size
    tokens: int
    loss: float
    copying_score: float | None = None  # the share of a passage's loss that is gone when it is repeated

    @property
    def cannot_copy(self) -> bool:
        return self.copying_score is not None and self.copying_score < _FULL_COPYING_SCORE / 3


class Backtest(NamedTuple):
    """The largest trial, as the smaller ones predict it."""

    predicted: float
    measured: float

    @property
    def error(self) -> float:
        return self.predicted / self.measured - 1


@dataclass(frozen=True)
class LossModel:
    trials: Sequence[Trial]  # the costliest first
    repetition: Repetition

    method = ""
    usual_error = 0.0  # of the log loss, for each factor of e in compute beyond the largest trial

    def curve(self, size: Size, tokens: float) -> float:
        """The log loss, apart from a constant."""
        raise NotImplementedError

    def risks(self, size: Size, tokens: float) -> dict[str, float]:
        """Errors in log loss that no backtest shows, each with its cause."""
        params, repetition = size.params, self.repetition
        return {
            "The dataset is repeated so often that the model may overfit, and the trials do not repeat it": (
                _REPETITION_ERROR_SHARE * repetition.overfitting(params, tokens)
                + 0.01 * math.log(tokens / repetition.effective_tokens(params, tokens))
            )
        }

    def possible_copying_drop(self, size: Size, tokens: float) -> float:
        """How far below the curve the log loss may end, if the job learns to copy and the trials did not."""
        return 0.0

    def loss(self, size: Size, tokens: float, through: Trial | None = None) -> float:
        anchor = through or self.trials[0]
        return anchor.loss * math.exp(self.curve(size, tokens) - self.curve(anchor.size, anchor.tokens))

    def _without_largest(self) -> Self | None:
        smaller = [trial for trial in self.trials if _flops(trial) < 0.6 * _flops(self.trials[0])]
        return replace(self, trials=smaller) if len(smaller) >= 2 else None

    @cached_property
    def backtest(self) -> Backtest | None:
        smaller, largest = self._without_largest(), self.trials[0]
        return Backtest(smaller.loss(largest.size, largest.tokens), largest.loss) if smaller else None

    def predict(self, size: Size, tokens: float) -> Prediction:
        largest, rate, doubts = self.trials[0], self.usual_error, []
        if (smaller := self._without_largest()) and (backtest := self.backtest):
            tested = math.log1p(backtest.error) / math.log(_flops(largest) / _flops(smaller.trials[0]))
            rate = math.sqrt((_USUAL_ERROR_WEIGHT * rate**2 + tested**2) / (_USUAL_ERROR_WEIGHT + 1))
            if abs(backtest.error) > UNRELIABLE_ERROR:
                bend = "steepening" if backtest.error > 0 else "flattening"
                doubts.append(
                    f"Predicted from the smaller trials, the largest was missed by {backtest.error:+.1%}, since the "
                    f"curve is still {bend}. A larger budget would help."
                )
        else:
            rate *= 2
            doubts.append("The budget allows too few trials for a backtest. Raise it.")
        risks = self.risks(size, tokens)
        doubts += [f"{cause}." for cause, error in risks.items() if error > UNRELIABLE_ERROR / 2]
        drop = self.possible_copying_drop(size, tokens)
        if drop > UNRELIABLE_ERROR:
            doubts.append(
                "The job may learn to copy from its context far better than the trials did. Its loss would then be "
                f"up to {-math.expm1(-drop):.0%} lower."
            )
        reach = abs(math.log(size.flops_per_token * tokens / _flops(largest)))
        deviation = math.hypot(rate * reach, math.sqrt(2) * typical_seed_noise(largest.tokens), *risks.values())
        if rate * reach > UNRELIABLE_ERROR and not doubts:
            doubts.append(
                f"The job has {math.exp(reach):,.0f} times the compute of the largest trial. Raise the budget."
            )
        predicted = prediction(self.loss(size, tokens), deviation, _DEGREES, doubts)
        margin_below = math.hypot(math.log(predicted.loss / predicted.low), drop)
        return predicted._replace(low=predicted.loss / math.exp(margin_below))


def _flops(trial: Trial) -> float:
    return trial.size.flops_per_token * trial.tokens


def _slope(later: Trial, earlier: Trial) -> float:
    return math.log(later.loss / earlier.loss) / math.log(later.tokens / earlier.tokens)


def _fading(distance: float, decay: float) -> float:
    """The integral of a slope that starts at 1, and falls by this rate."""
    return -math.expm1(-decay * distance) / decay


@dataclass(frozen=True)
class SizeLadder(LossModel):
    method = "a scaling law, fitted to smaller models"
    usual_error = 0.004

    @classmethod
    def of(cls, trials: Sequence[Trial], repetition: Repetition) -> Self:
        """Trials that have not learned to copy lie far above the law that the others follow."""
        copying = [trial for trial in trials if not trial.cannot_copy]
        return cls(copying if len(copying) >= 2 else trials, repetition)

    @cached_property
    def _law(self) -> ScalingLaw:
        runs = []
        for size, tokens, loss, _ in self.trials:
            effective = self.repetition.effective_tokens(size.params, tokens)
            runs.append(
                Run(size.flops_per_token, effective, loss / math.exp(self.repetition.overfitting(size.params, tokens)))
            )
        return fit_scaling_law(runs)

    def curve(self, size: Size, tokens: float) -> float:
        # FLOPs per token stand for the size, since they count experts and the head as the model uses them.
        loss = self._law.loss(size.flops_per_token, self.repetition.effective_tokens(size.params, tokens))
        return math.log(loss) + self.repetition.overfitting(size.params, tokens)

    def risks(self, size: Size, tokens: float) -> dict[str, float]:
        # The gain from copying comes within the first millions of tokens, and bends the curve for long after.
        has_short_trial = any(trial.tokens < _SETTLED_TOKENS or trial.cannot_copy for trial in self.trials)
        nearness = 1.0 if has_short_trial else min(1.0, LEAST_RUNG_TOKENS / self.trials[0].tokens)
        sizes = {trial.size.flops_per_token for trial in self.trials}
        return super().risks(size, tokens) | {
            "The trials are too short to follow a scaling law closely, so the budget should be raised": 0.1 * nearness,
            "The budget allows trials of only one size, so the effect of another is assumed": (
                _ASSUMED_SIZE_ERROR * abs(math.log(size.flops_per_token / max(sizes))) * (len(sizes) == 1)
            ),
        }


@dataclass(frozen=True)
class FineTuningLadder(LossModel):
    """Its trials repeat a part of the dataset as often as the job repeats the whole, so repeats need no term."""

    method = "the job's own model, on parts of the dataset"
    usual_error = 0.01

    def curve(self, size: Size, tokens: float) -> float:
        largest, second, *smaller = self.trials
        slope, decay = _slope(largest, second), _USUAL_FINE_TUNING_DECAY
        if smaller and (earlier := _slope(second, smallest := smaller[0])) < slope < 0:
            measured = 2 * math.log(earlier / slope) / math.log(largest.tokens / smallest.tokens)
            decay += (min(measured, 1) - decay) * smallest.tokens / (smallest.tokens + 5000)
        if (distance := math.log(tokens / largest.tokens)) <= 0:
            return slope * distance
        # The slope was measured halfway between the two trials.
        return slope * math.pow(second.tokens / largest.tokens, decay / 2) * _fading(distance, decay)

    def risks(self, size: Size, tokens: float) -> dict[str, float]:
        return {
            "The loss rose with the length of the trials, so the learning rate or the epochs may be too high": (
                UNRELIABLE_ERROR * (self.trials[0].loss > 1.01 * self.trials[1].loss)
            ),
            "The loss falls so fast that the trials cannot show where it will level off": (
                0.25 * abs(self.curve(size, tokens))
            ),
        }


@dataclass(frozen=True)
class LengthLadder(LossModel):
    """The loss follows the trigram baseline, gains on it steadily, and drops when the model learns to copy."""

    baseline: TrigramBaseline
    narrower: Trial | None = None

    method = "the job's own model on fewer tokens, continued along a trigram model's curve"
    usual_error = 0.009

    def _halfway_tokens(self, hidden: int, reward: float) -> float:
        """When half of the gain from copying has come. That is sooner where training rewards it more."""
        largest = self.trials[0]
        trial_width = min(largest.size.hidden, _MAX_COPYING_WIDTH)
        reward = min(max(reward, _MIN_COPYING_REWARD), _MAX_COPYING_REWARD)
        tokens = _REFERENCE_COPYING_TOKENS * math.pow(_REFERENCE_COPYING_REWARD / reward, _COPYING_REWARD_EXPONENT)
        tokens *= math.sqrt(_REFERENCE_COPYING_WIDTH / trial_width)
        if (score := largest.copying_score) is not None:
            learned = min(max(score, _FIRST_COPYING_SCORE) / _FULL_COPYING_SCORE, 0.98)
            measured = largest.tokens * (1 / learned - 1) ** (1 / _COPYING_STEEPNESS)
            # A trial that has not begun to copy gives only a lower bound.
            tokens = measured if score > _FIRST_COPYING_SCORE else max(tokens, measured)
        return tokens * math.sqrt(trial_width / min(hidden, _MAX_COPYING_WIDTH))

    def _copying(self, size: Size, tokens: float, reward_ratio: float = 1.0) -> float:
        """How much of the gain from copying has come."""
        halfway_tokens = self._halfway_tokens(size.hidden, reward_ratio * self.baseline.training_copying_gain)
        return float(1 / (1 + (halfway_tokens / tokens) ** _COPYING_STEEPNESS))

    def possible_copying_drop(self, size: Size, tokens: float) -> float:
        """A trial that has not begun to copy cannot rule out that the job learns to, early and with a large gain."""
        largest = self.trials[0]
        gain = min(self.baseline.copying_gain, _MOST_COPYING_GAIN)
        in_trial = self._copying(largest.size, largest.tokens)
        expected = gain * (self._copying(size, self.repetition.effective_tokens(size.params, tokens)) - in_trial)
        possible = _MAX_COPYING_GAIN_RATIO * gain * (self._copying(size, tokens, _MAX_COPYING_REWARD_RATIO) - in_trial)
        return max(0.0, possible - expected)

    def _expected(self, size: Size, tokens: float) -> float:
        effective = self.repetition.effective_tokens(size.params, tokens)
        gain_per_log_tokens = float(np.clip(0.008 + 0.016 * math.log(size.hidden / 64), -0.005, 0.04))
        from_repeats = sum(
            source.validation
            * self.baseline.gain_beyond(
                self.repetition.unique_tokens(source.epoch_tokens),
                math.log(source.effective_epochs(size.params, tokens)),
            )
            for source in self.repetition.repeated(tokens)
        )
        return (
            self.baseline.log_loss(self.repetition.unique_tokens(tokens))
            - from_repeats
            - gain_per_log_tokens * math.log(effective)
            - min(self.baseline.copying_gain, _MOST_COPYING_GAIN) * self._copying(size, effective)
            + self.repetition.overfitting(size.params, tokens)
        )

    def _excess(self, trial: Trial) -> float:
        return math.log(trial.loss) - self._expected(trial.size, trial.tokens)

    def on_dataset(self, repetition: Repetition, baseline: TrigramBaseline) -> Self:
        """The model of another dataset, whose trials would be as far from their baseline."""
        other = replace(self, repetition=repetition, baseline=baseline, narrower=None)
        losses = (math.exp(self._excess(one) + other._expected(one.size, one.tokens)) for one in self.trials)
        return replace(other, trials=[one._replace(loss=loss) for one, loss in zip(self.trials, losses, strict=True)])

    def curve(self, size: Size, tokens: float) -> float:
        largest, second = self.trials[:2]
        slope = (self._excess(largest) - self._excess(second)) / math.log(largest.tokens / second.tokens)
        distance = math.log(self.repetition.effective_tokens(size.params, tokens) / largest.tokens)
        # The slope between very short trials is mostly noise.
        trust = 0.1 + 0.9 * second.tokens / (second.tokens + 2e6)
        beyond = trust * _fading(distance, 0.3) if distance > 0 else distance
        return self._expected(size, tokens) + slope * beyond + self._of_width(size)

    def _of_width(self, size: Size) -> float:
        """Shift the curve of another width, so that at the narrower trial's length it has the gap that was measured."""
        own, narrower = self.trials[0].size, self.narrower
        if narrower is None or own.hidden in (size.hidden, narrower.size.hidden):
            return 0.0
        measured = max(0, math.log(narrower.loss / self.loss(own, narrower.tokens)))
        wanted, tried = ((other.hidden / own.hidden) ** -0.45 - 1 for other in (size, narrower.size))
        return float(
            measured * wanted / tried - self._expected(size, narrower.tokens) + self._expected(own, narrower.tokens)
        )

    def risks(self, size: Size, tokens: float) -> dict[str, float]:
        largest = self.trials[0]
        sooner, later = (self._copying(size, tokens * factor) for factor in (1.8, 1 / 1.8))
        begun = self._copying(largest.size, largest.tokens * 1.8) - self._copying(largest.size, largest.tokens / 1.8)
        copying = self.baseline.copying_gain * math.hypot((sooner - later) / 2, begun / 2, 0.12 * (1 - later))
        share = -math.expm1(-self.baseline.copying_gain)
        return super().risks(size, tokens) | {
            f"Learning to copy from its context could lower the loss by {share:.0%}, and tends to happen suddenly, at "
            "about this job's length": copying,
            "The trials were of other widths": _SIZE_ERROR * abs(math.log(size.hidden / largest.size.hidden)),
        }
