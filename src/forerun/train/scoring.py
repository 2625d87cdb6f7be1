"""Score sequences without gradients, under the run's layout."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from forerun.job.resolved import ResolvedTrain
from forerun.model.kernels.cross_entropy import Head
from forerun.model.scoring import Tokens, indexed_window_batches
from forerun.parallel.parallelize import ParallelModel
from forerun.train.batches import Rows, padded, padded_length

TokenSequence = tuple[Tokens, Tokens]  # inputs and targets
# Receives the batches done and their total, and must return the same on every rank.
KeepScoring = Callable[[int, int], bool]


class Scorer:
    def __init__(self, model: ParallelModel, head: Head, settings: ResolvedTrain) -> None:
        self._model, self._mesh, self._head = model, model.mesh, head
        self._batch_tokens = settings.micro_batch * settings.seq_len

    @torch.no_grad()
    def log_probs(self, sequences: Sequence[TokenSequence], keep_scoring: KeepScoring) -> NDArray[np.float64] | None:
        """The sum over each sequence's targets, or None if stopped. All ranks pass the same sequences."""
        mesh, dp = self._mesh, self._mesh.layout.dp
        batches = list(indexed_window_batches(sequences, self._model.shape.context, self._batch_tokens))
        # Sharded ranks must make the same number of passes, so some end with an empty one.
        empty = [0], padded((np.zeros((0, 0), np.int64), np.zeros((0, 0), np.int64)), 1, 1)
        own = [*batches[mesh.place.dp :: dp], empty][: math.ceil(len(batches) / dp)]
        sums = torch.zeros(len(sequences), dtype=torch.float64, device=mesh.device)
        # Batch sizes vary here, and each size would recompile.
        with torch.compiler.set_stance("force_eager") if self._model.compiled else nullcontext():
            for done, (indices, rows) in enumerate(own):
                if not keep_scoring(done, len(own)):
                    return None
                if (row_sums := self._row_sums(rows)) is not None:
                    sums.index_add_(0, torch.tensor(indices, device=mesh.device), row_sums)
        self._model.release_gathered()
        return mesh.world.sum_(sums).cpu().numpy()

    def _row_sums(self, rows: Rows) -> Tensor | None:
        """Run one batch through the stages in turn. The training schedule cannot, because its sizes are fixed."""
        mesh, (count, length) = self._mesh, rows[0].shape
        length = padded_length(length, mesh.layout)
        inputs, targets = (torch.from_numpy(plane).to(mesh.device) for plane in padded(rows, count, length))

        head = self._head._replace(max_targets=int((rows[1] >= 0).sum()))

        def readout(hidden: Tensor, weight: Tensor) -> Tensor:
            return head.log_probs(hidden, weight, mesh.cp.own_chunk(targets, 1)).double().sum(1)

        for stage in self._model.stages:
            incoming = None if stage.first else self._pass(dist.irecv, self._model.states_like(count, length), -1)
            value: Tensor = stage(inputs, incoming=incoming, readout=readout).value
            if stage.last:
                return value if mesh.tp.index == 0 else None
            self._pass(dist.isend, value.contiguous(), 1)
        return None

    def _pass(self, operation: Callable[..., object], states: Tensor, offset: int) -> Tensor:
        pp = self._mesh.pp
        with pp.traffic.exchange(states.nbytes * (offset > 0)):
            neighbour = pp.ranks[(pp.index + offset) % pp.size]
            for work in dist.batch_isend_irecv([dist.P2POp(operation, states, neighbour, pp.group)]):
                work.wait()
        return states
