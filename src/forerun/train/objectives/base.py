"""The interface of an objective, and the logits that it computes its loss from."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forerun.arch.sharding import Box
from forerun.job.resolved import ResolvedTrain
from forerun.model.kernels.cross_entropy import Head, Tokens
from forerun.parallel.parallelize import ParallelModel
from forerun.parallel.process_group import ParallelGroup
from forerun.runs.events import Emit
from forerun.runs.folder import RunFolder
from forerun.train.batches import Batch, BatchSource, Fields, Rows, target_bound
from forerun.train.scoring import TokenSequence
from forerun.train.shared_prefixes import share_prefixes


class Loss(NamedTuple):
    """Sums over a micro-batch. A step minimizes its `total` over its `denominator`, however it is split."""

    total: Tensor
    denominator: Tensor
    # Logged over the same denominator. One named `loss` is logged in place of `total`.
    metrics: dict[str, Tensor] | None = None


class Logits(NamedTuple):
    """The logits of a micro-batch, which are only ever computed in chunks. Negative targets count for nothing."""

    hidden_btd: Tensor
    weight_vd: Tensor
    head: Head
    tp: ParallelGroup

    def cross_entropy(self, targets_bt: Tensor) -> Tensor:
        """Summed over the tokens. This is the fast path, which computes the logits once."""
        return self.head.summed_loss(self.hidden_btd, self.weight_vd, targets_bt)[0]

    def log_probs(self, targets_bt: Tensor) -> Tensor:
        """Of each target, and 0 where there is none."""
        return self.head.log_probs(self.hidden_btd, self.weight_vd, targets_bt)

    def soft_cross_entropy(
        self, targets_bt: Tensor, probabilities: Callable[[Tokens], Tensor], weight: float
    ) -> tuple[Tensor, Tensor]:
        """Summed, against `weight` of a distribution and the rest of the true token; and against that token alone.

        `probabilities` gives the distribution for some tokens, by their index in the flattened micro-batch.
        """
        targets_n1 = targets_bt.reshape(-1, 1).clamp(min=0)

        def shift(tokens: Tokens) -> Tensor:
            soft_nv = probabilities(tokens)
            soft_nv.scatter_add_(1, targets_n1[tokens], soft_nv.new_full((len(soft_nv), 1), -1))
            (own_vocab,) = Box.whole(soft_nv.shape[1:]).part(0, self.tp.index, self.tp.size).slices
            return soft_nv[:, own_vocab].mul_(weight)

        hard, added = self.head.summed_loss(self.hidden_btd, self.weight_vd, targets_bt, shift)
        return hard + self.tp.sum_(added), hard.detach()


class TrainingStart(NamedTuple):
    """What an objective may use before the first step of an attempt."""

    run: RunFolder
    model_fingerprint: str  # of the initial model
    rows: Iterable[Rows]  # in groups, covering all that the attempt may train on
    row_count: int
    validation_pairs: list[TokenSequence]
    initial_log_probs: Callable[[Sequence[TokenSequence]], NDArray[np.float64]]  # all ranks must call it together
    emit: Emit


class Objective:
    metric_names: tuple[str, ...] = ()  # of `Loss.metrics`, which every pipeline stage must know
    reads_pairs = False  # whether validation asks it for `pair_metrics`

    def __init__(self, model: ParallelModel, settings: ResolvedTrain) -> None:
        self.model, self.settings = model, settings

    def before_training(self, start: TrainingStart) -> None:
        """Runs on every rank, before a checkpoint is restored."""

    def on_host(self, batch: Batch) -> Batch:
        """Runs before the batch goes to the device, possibly in another thread. It may add fields."""
        return batch

    def with_target_bound(self, batch: Batch) -> Batch:
        """For `on_host`, if `loss` scores no other tokens than the batch's targets. A GPU then skips the others."""
        bound = target_bound(batch.fields["targets"], self.settings.micro_batch, self.model.mesh.cp.size)
        return replace(batch, max_targets=bound)

    def with_shared_prefixes(self, batch: Batch) -> Batch:
        """For the end of `on_host`, if `loss` reads only the tokens with a target, and in any order."""
        if not self.model.shares_prefixes:
            return batch
        return share_prefixes(batch, self.settings.micro_batch, self.model.shape, self.model.mesh.device.type == "cuda")

    def batches(self, dataset: BatchSource) -> BatchSource:
        """A step's batch is requested after the previous update, so a source may sample from the current weights."""
        return dataset

    @torch.no_grad()
    def prepare(self, fields: Fields) -> Fields:
        """Runs on the last stage before its forward pass, on whole sequences. It may add fields."""
        return fields

    def loss(self, logits: Logits, fields: Fields) -> Loss:
        """Under context parallelism, both cover this rank's slice of each sequence."""
        raise NotImplementedError

    def pair_metrics(self, sequences: Sequence[TokenSequence], log_probs_n2: NDArray[np.float64]) -> dict[str, float]:
        """`loss` and the other metrics, as means over pairs. `sequences` alternates between chosen and rejected."""
        raise NotImplementedError
