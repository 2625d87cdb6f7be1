"""What repeated epochs are worth, and what they cost in overfitting."""

import math
from dataclasses import dataclass
from typing import NamedTuple

# Each epoch is worth less than the last, and all of them together this many (arXiv 2305.16264).
_REPEATS_WORTH = 15.4
# Fitted to runs of 2 to 8 epochs, with 0.9 to 25 parameters for each unique token.
_LEAST_POWER, _POWER_PARAMS_PER_TOKEN = 0.55, 0.3
_OVERFIT_SCALE, _OVERFIT_POWER, _OVERFIT_PARAMS_PER_TOKEN, _MOST_OVERFIT = 0.0068, 1.7, 2.0, 0.5


class SourceShare(NamedTuple):
    epoch_tokens: float  # the length of a run in which this source makes one epoch
    training: float = 1.0
    validation: float = 1.0

    def effective_epochs(self, params: float, tokens: float) -> float:
        """The new data that would teach as much. A model that can memorize its dataset gains less from repeats."""
        if (epochs := tokens / self.epoch_tokens) <= 1:
            return epochs
        worth = 1 + _REPEATS_WORTH * -math.expm1((1 - epochs) / _REPEATS_WORTH)
        power = _LEAST_POWER + (1 - _LEAST_POWER) / (1 + params / self.epoch_tokens / _POWER_PARAMS_PER_TOKEN)
        return math.pow(worth, power)

    def overfitting(self, params: float, tokens: float) -> float:
        excess_size = math.log1p((params / self.epoch_tokens / _OVERFIT_PARAMS_PER_TOKEN) ** 4) / 4
        excess_epochs = math.pow(max(0, tokens / self.epoch_tokens - 1), _OVERFIT_POWER) - 0.7
        return _OVERFIT_SCALE * excess_size * max(0, excess_epochs)


@dataclass(frozen=True)
class Repetition:
    sources: list[SourceShare]

    def repeated(self, tokens: float) -> list[SourceShare]:
        return [source for source in self.sources if tokens > source.epoch_tokens]

    def unique_tokens(self, tokens: float) -> float:
        return sum(source.training * min(tokens, source.epoch_tokens) for source in self.sources)

    def effective_tokens(self, params: float, tokens: float) -> float:
        return sum(one.training * one.epoch_tokens * one.effective_epochs(params, tokens) for one in self.sources)

    def overfitting(self, params: float, tokens: float) -> float:
        """The rise in log loss."""
        return min(sum(one.validation * one.overfitting(params, tokens) for one in self.sources), _MOST_OVERFIT)
