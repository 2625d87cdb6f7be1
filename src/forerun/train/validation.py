"""Score the run's held-out documents under its layout."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from forerun.data import Tokenizer
from forerun.data.scored import Item, to_score
from forerun.job.resolved import ResolvedTrain
from forerun.model.scoring import Score, window_batches
from forerun.train.batches import Rows, padded, padded_length
from forerun.train.learner import Learner


class Validation:
    def __init__(self, learner: Learner, items: Sequence[Item], tokenizer: Tokenizer, settings: ResolvedTrain) -> None:
        self._model, self._objective, self._mesh = learner.model, learner.objective, learner.model.mesh
        pairs, texts = to_score(tokenizer, items)
        tokens = sum(int((targets >= 0).sum()) for _, targets in pairs)
        self._unscored = Score(0, tokens, sum(len(text.encode()) for text in texts), len(texts))
        batch_tokens, dp = settings.micro_batch * settings.seq_len, self._mesh.layout.dp
        batches = list(window_batches(pairs, self._model.shape.context, batch_tokens))
        # Sharded ranks must make the same number of passes, so some end with an empty one.
        empty = padded((np.zeros((0, 0), np.int64), np.zeros((0, 0), np.int64)), 1, 1)
        self._own = [*batches[self._mesh.place.dp :: dp], empty][: math.ceil(len(batches) / dp)]

    @torch.no_grad()
    def score(self, goes_on: Callable[[int, int], bool]) -> Score | None:
        """`goes_on` is told the batches done and their total, and answers the same on every rank."""
        nats = torch.zeros((), dtype=torch.float64, device=self._mesh.device)
        # Batches here come in many sizes, and each would be compiled anew.
        with torch.compiler.set_stance("force_eager") if self._model.compiled else nullcontext():
            for done, rows in enumerate(self._own):
                if not goes_on(done, len(self._own)):
                    return None
                nats += self._own_nats(rows)
        self._model.release_gathered()
        return self._unscored + Score(nats=float(self._mesh.world.sum_(nats)))

    def _own_nats(self, rows: Rows) -> Tensor | float:
        """One batch through the stages in turn. The training schedule cannot do this: it has one fixed size."""
        mesh, (count, length) = self._mesh, rows[0].shape
        length = padded_length(length, mesh.layout)
        inputs, targets = (torch.from_numpy(plane).to(mesh.device) for plane in padded(rows, count, length))
        for stage in self._model.stages:
            incoming = None if stage.first else self._pass(dist.irecv, self._model.states_like(count, length), -1)
            value: Tensor = stage(inputs, incoming=incoming, readout=self._objective.summed_loss(targets)).value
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
