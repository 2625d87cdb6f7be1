"""What repeated epochs are worth, and what they cost in overfitting."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from forerun.plan.forecast.constants import RepetitionConstants, fitted_constants

# Each epoch is worth less than the last, and all of them together this many (arXiv 2305.16264).
_REPEATS_WORTH = 15.4
# These are assumed. They shape the terms, whose sizes are fitted.
_MEMORIZING_PARAMS_PER_TOKEN = 0.3
_OVERFIT_ONSET_SHARPNESS = 4
_HARMLESS_REPEATS = 0.7
_MAX_OVERFIT = 0.5


class SourceShare(NamedTuple):
    epoch_tokens: float  # the length of a run in which this source makes one epoch
    training: float = 1.0
    validation: float = 1.0


@dataclass(frozen=True)
class Repetition:
    sources: list[SourceShare]
    constants: RepetitionConstants = field(default_factory=lambda: fitted_constants().repetition)

    def repeated(self, tokens: float) -> list[SourceShare]:
        return [source for source in self.sources if tokens > source.epoch_tokens]

    def unique_tokens(self, tokens: float) -> float:
        return sum(source.training * min(tokens, source.epoch_tokens) for source in self.sources)

    def effective_epochs(self, source: SourceShare, params: float, tokens: float) -> float:
        """The new data that would teach as much. A model that can memorize its dataset gains less from repeats."""
        epochs = tokens / source.epoch_tokens
        if epochs <= 1:
            return epochs
        worth = 1 + _REPEATS_WORTH * -math.expm1((1 - epochs) / _REPEATS_WORTH)
        min_power = self.constants.memorizing_power
        power = min_power + (1 - min_power) / (1 + params / source.epoch_tokens / _MEMORIZING_PARAMS_PER_TOKEN)
        return math.pow(worth, power)

    def effective_tokens(self, params: float, tokens: float) -> float:
        return sum(
            source.training * source.epoch_tokens * self.effective_epochs(source, params, tokens)
            for source in self.sources
        )

    def overfitting(self, params: float, tokens: float) -> float:
        """The rise in log loss."""
        rise = sum(source.validation * self._overfitting_on(source, params, tokens) for source in self.repeated(tokens))
        return min(rise, _MAX_OVERFIT)

    def _overfitting_on(self, source: SourceShare, params: float, tokens: float) -> float:
        constants = self.constants
        relative_size = params / source.epoch_tokens / constants.overfit_params_per_token
        excess_size = math.log1p(relative_size**_OVERFIT_ONSET_SHARPNESS) / _OVERFIT_ONSET_SHARPNESS
        excess_epochs = math.pow(tokens / source.epoch_tokens - 1, constants.overfit_power) - _HARMLESS_REPEATS
        return constants.overfit_scale * excess_size * max(0, excess_epochs)
