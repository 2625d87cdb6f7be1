"""Score the run's held-out data: the cross-entropy of each source, and the objective's metrics on preference pairs."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.data.scored_tokens import ScoredTokens
from forerun.job.resolved import ResolvedTrain
from forerun.model.scoring import Score
from forerun.runs.metrics import are_pairs_tied
from forerun.train.scoring import KeepScoring, Scorer, TokenSequence
from forerun.train.train_state import TrainState


class ValidationScore(NamedTuple):
    loss: float
    bits_per_byte: float
    tokens: int
    loss_by_source: dict[str, float]
    metrics: dict[str, float]  # NaN if it has no value


class _Source(NamedTuple):
    unscored: Score
    sequences: slice
    pairs_n2: NDArray[np.int64]  # the indices of each pair's chosen and rejected sequences


class Validation:
    def __init__(
        self,
        train_state: TrainState,
        scored_by_source: Mapping[str, ScoredTokens],
        weights: Mapping[str, float] | None,
        settings: ResolvedTrain,
    ) -> None:
        """With `weights`, the loss is the weighted mean of the sources' losses."""
        self._objective, self._weights = train_state.forward_pass.objective, weights
        self.scorer = Scorer(train_state.model, train_state.forward_pass.head, settings)
        self.sequences: list[TokenSequence] = []
        self._sources: dict[str, _Source] = {}
        for name, scored in scored_by_source.items():
            tokens = sum(int((targets >= 0).sum()) for _, targets in scored.pairs)
            unscored = Score(0, tokens, sum(len(text.encode()) for text in scored.texts), len(scored.texts))
            first, end = len(self.sequences), len(self.sequences) + len(scored.pairs)
            preferences = scored.preferences if self._objective.reads_pairs else []
            self.sequences += [*scored.pairs, *(rejected for _, rejected in preferences)]
            pairs = [(first + chosen, end + number) for number, (chosen, _) in enumerate(preferences)]
            if tokens:
                self._sources[name] = _Source(unscored, slice(first, end), np.array(pairs, np.int64).reshape(-1, 2))

    def paired_sequences(self) -> list[TokenSequence]:
        return [self.sequences[index] for source in self._sources.values() for index in source.pairs_n2.flat]

    def score(self, keep_scoring: KeepScoring) -> ValidationScore | None:
        if (log_probs := self.scorer.log_probs(self.sequences, keep_scoring)) is None:
            return None
        scores = {
            name: source.unscored + Score(nats=-float(log_probs[source.sequences].sum()))
            for name, source in self._sources.items()
        }
        total, losses = sum(scores.values(), Score()), {name: score.loss for name, score in scores.items()}
        parts = [(score, self._weights[name]) for name, score in scores.items()] if self._weights else [(total, 1.0)]
        loss, bits_per_byte = np.average(
            [(score.loss, score.bits_per_byte) for score, _ in parts], axis=0, weights=[weight for _, weight in parts]
        ).tolist()
        paired = {name: source.pairs_n2 for name, source in self._sources.items() if len(source.pairs_n2)}
        if not paired:
            return ValidationScore(loss, bits_per_byte, total.tokens, losses, {})
        by_source = {
            name: self._objective.pair_metrics([self.sequences[index] for index in pairs.flat], log_probs[pairs])
            | {"cross_entropy": losses[name]}
            for name, pairs in paired.items()
        }
        shares = [self._weights[name] if self._weights else len(pairs) for name, pairs in paired.items()]
        metrics = {
            key: float(np.average([own[key] for own in by_source.values()], weights=shares))
            for key in next(iter(by_source.values()))
        }
        losses |= {name: own["loss"] for name, own in by_source.items()}
        pair_loss = metrics.pop("loss")
        if are_pairs_tied(metrics):
            metrics["reward_accuracy"] = math.nan
        return ValidationScore(pair_loss, bits_per_byte, total.tokens, losses, metrics)
