"""Forward and backward over a step's micro-batches.

Losses are summed and divided by the whole step's target tokens, so the split into micro-batches changes nothing.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.job.resolved import ResolvedTrain
from forerun.model.decoder import Decoder
from forerun.model.kernels.cross_entropy import head_loss, softmax_loss
from forerun.model.masks import block_mask, strip_mask
from forerun.model.moe import balance_loss
from forerun.train.batches import Batch

_FLEX_MIN_HEAD_DIM = 16


class Outcome(NamedTuple):
    """Of a micro-batch or, summed, of a step. Still on the device."""

    loss: Tensor
    balance_loss: Tensor
    counts_le: Tensor  # by MoE layer and expert; empty for a dense model


class NextToken:
    """The objective: cross-entropy of the next token, plus the experts' balance loss."""

    def __init__(self, model: Decoder, settings: ResolvedTrain, compiled: bool) -> None:
        self._model, self._settings = model, settings
        self._softmax_loss = torch.compile(softmax_loss, dynamic=False) if compiled else softmax_loss
        flex = compiled and model.norm.weight.is_cuda and model.shape.head_dim >= _FLEX_MIN_HEAD_DIM
        self._build_mask = block_mask if flex else strip_mask

    def __call__(self, planes_3bt: Tensor, step_tokens: int) -> tuple[Tensor, Outcome]:
        inputs, targets, positions = planes_3bt
        summed_loss, loads = self._model(
            inputs,
            # On a CPU, strips beat the causal kernel even where no document masks anything.
            positions if self._settings.document_mask or not inputs.is_cuda else None,
            readout=partial(head_loss, targets=targets, loss_of=self._softmax_loss),
            counted_bt=targets >= 0,
            build_mask=self._build_mask,
        )
        loss = summed_loss / step_tokens
        if not loads:
            return loss, Outcome(loss.detach(), loss.new_zeros(()), loss.new_zeros(0, 0))
        balance = torch.stack([balance_loss(load) for load in loads]).mean() / step_tokens
        counts_le = torch.stack([load.counts_be.sum(0) for load in loads])
        return loss + self._settings.balance_loss_weight * balance, Outcome(loss.detach(), balance.detach(), counts_le)


class AccumulatingStepper:
    def __init__(self, objective: NextToken, micro_batch: int) -> None:
        self._objective, self._micro_batch = objective, micro_batch

    def forward_backward(self, batch: Batch) -> Outcome:
        outcomes = []
        for planes_3bt in batch.planes_3bt.split(self._micro_batch, dim=1):
            minimised, outcome = self._objective(planes_3bt, batch.target_tokens)
            minimised.backward()
            outcomes.append(outcome)
        return Outcome(*(torch.stack(parts).sum(0) for parts in zip(*outcomes, strict=True)))
