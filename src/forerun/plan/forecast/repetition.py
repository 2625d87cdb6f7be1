"""What repeated epochs are worth, and what they cost in overfitting."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

# Each epoch is worth less than the last, and all of them together this many (arXiv 2305.16264).
_REPEATS_WORTH = 15.4
# Fitted to runs of 2 to 8 epochs, with 0.9 to 25 parameters for each unique token.
_LEAST_POWER, _POWER_PARAMS_PER_TOKEN = 0.55, 0.3
_OVERFIT_SCALE, _OVERFIT_POWER, _OVERFIT_PARAMS_PER_TOKEN, _MOST_OVERFIT = 0.0068, 1.7, 2.0, 0.5


@dataclass(frozen=True)
class Repetition:
    sources: list[tuple[float, float]]  # each one's share of the training tokens, and its unique tokens

    @property
    def fresh_tokens(self) -> float:
        """How long a run can be before any source repeats."""
        return min(unique / share for share, unique in self.sources)

    def unique_tokens(self, tokens: float) -> float:
        return sum(min(share * tokens, unique) for share, unique in self.sources)

    def _repeated(self, params: float, tokens: float) -> Iterator[tuple[float, float, float]]:
        """Yield the share, the epochs and the parameters per unique token of each source that repeats."""
        for share, unique in self.sources:
            if share * tokens > unique:
                yield share, share * tokens / unique, share * params / unique

    def effective_tokens(self, params: float, tokens: float) -> float:
        """The new tokens that would teach as much. A model that can memorize its dataset gains less from repeats."""
        effective = tokens
        for share, epochs, params_per_token in self._repeated(params, tokens):
            worth = 1 + _REPEATS_WORTH * -math.expm1((1 - epochs) / _REPEATS_WORTH)
            power = _LEAST_POWER + (1 - _LEAST_POWER) / (1 + params_per_token / _POWER_PARAMS_PER_TOKEN)
            effective -= share * tokens * (1 - worth**power / epochs)
        return effective

    def overfitting(self, params: float, tokens: float) -> float:
        """The rise in log loss."""
        rise = 0.0
        for share, epochs, params_per_token in self._repeated(params, tokens):
            excess_size = math.log1p((params_per_token / _OVERFIT_PARAMS_PER_TOKEN) ** 4) / 4
            rise += share * _OVERFIT_SCALE * excess_size * max(0, (epochs - 1) ** _OVERFIT_POWER - 0.7)
        return min(rise, _MOST_OVERFIT)
