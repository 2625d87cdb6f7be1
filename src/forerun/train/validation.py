"""Score the run's held-out documents under its layout."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from forerun.data.scored_tokens import ScoredTokens
from forerun.job.resolved import ResolvedTrain
from forerun.model.scoring import Score, window_batches
from forerun.train.batches import Rows, padded, padded_length
from forerun.train.train_state import TrainState


class ValidationScore(NamedTuple):
    loss: float
    bits_per_byte: float
    tokens: int
    loss_by_source: dict[str, float]


class Validation:
    def __init__(
        self,
        train_state: TrainState,
        scored_by_source: Mapping[str, ScoredTokens],
        weights: Mapping[str, float] | None,
        settings: ResolvedTrain,
    ) -> None:
        """With `weights`, the loss is the weighted mean of the sources' losses."""
        self._model, self._forward_pass, self._mesh = (
            train_state.model,
            train_state.forward_pass,
            train_state.model.mesh,
        )
        self._weights, self._unscored, batches = weights, dict[str, Score](), list[tuple[int, Rows]]()
        batch_tokens, dp = settings.micro_batch * settings.seq_len, self._mesh.layout.dp
        for number, (source, scored) in enumerate(scored_by_source.items()):
            pairs, texts = scored.pairs, scored.texts
            tokens = sum(int((targets >= 0).sum()) for _, targets in pairs)
            self._unscored[source] = Score(0, tokens, sum(len(text.encode()) for text in texts), len(texts))
            batches += [(number, rows) for rows in window_batches(pairs, self._model.shape.context, batch_tokens)]
        # Sharded ranks must make the same number of passes, so some end with an empty one.
        empty = padded((np.zeros((0, 0), np.int64), np.zeros((0, 0), np.int64)), 1, 1)
        self._own = [*batches[self._mesh.place.dp :: dp], (0, empty)][: math.ceil(len(batches) / dp)]

    @torch.no_grad()
    def score(self, keep_waiting: Callable[[int, int], bool]) -> ValidationScore | None:
        """`should_continue` receives the batches done and their total, and must return the same on every rank."""
        nats = torch.zeros(len(self._unscored), dtype=torch.float64, device=self._mesh.device)
        # Batch sizes vary here, and each size would recompile.
        with torch.compiler.set_stance("force_eager") if self._model.compiled else nullcontext():
            for done, (source, rows) in enumerate(self._own):
                if not keep_waiting(done, len(self._own)):
                    return None
                nats[source] += self._own_nats(rows)
        self._model.release_gathered()
        sums = zip(self._unscored.items(), self._mesh.world.sum_(nats).tolist(), strict=True)
        scores = {source: unscored + Score(nats=own) for (source, unscored), own in sums if unscored.tokens}
        total = sum(scores.values(), Score())
        parts = (
            [(score, self._weights[source]) for source, score in scores.items()] if self._weights else [(total, 1.0)]
        )
        loss, bits_per_byte = np.average(
            [(score.loss, score.bits_per_byte) for score, _ in parts], axis=0, weights=[weight for _, weight in parts]
        ).tolist()
        return ValidationScore(loss, bits_per_byte, total.tokens, {source: one.loss for source, one in scores.items()})

    def _own_nats(self, rows: Rows) -> Tensor | float:
        """Run one batch through the stages in turn. The training schedule cannot, because its sizes are fixed."""
        mesh, (count, length) = self._mesh, rows[0].shape
        length = padded_length(length, mesh.layout)
        inputs, targets = (torch.from_numpy(plane).to(mesh.device) for plane in padded(rows, count, length))
        for stage in self._model.stages:
            incoming = None if stage.first else self._pass(dist.irecv, self._model.states_like(count, length), -1)
            value: Tensor = stage(inputs, incoming=incoming, readout=self._forward_pass.cross_entropy(targets)).value
            if stage.last:
                return value * (mesh.tp.index == 0)
            self._pass(dist.isend, value.contiguous(), 1)
        return 0.0

    def _pass(self, operation: Callable[..., object], states: Tensor, offset: int) -> Tensor:
        pp = self._mesh.pp
        with pp.traffic.exchange(states.nbytes * (offset > 0)):
            neighbour = pp.ranks[(pp.index + offset) % pp.size]
            for work in dist.batch_isend_irecv([dist.P2POp(operation, states, neighbour, pp.group)]):
                work.wait()
        return states
