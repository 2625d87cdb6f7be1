"""Total a step over the ranks, clip, update the weights, and move the routers' bias.

Whether a step was finite is decided from those totals and acted on by the device. So all ranks skip together, and
no host waits.
"""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from forerun.counts import MUON_ROLES, Weight
from forerun.counts.boxes import Box
from forerun.job.resolved import ResolvedTrain
from forerun.model.stored import Part
from forerun.parallel.laid_out import LaidOutModel
from forerun.parallel.pieces import Piece
from forerun.train.batches import Batch
from forerun.train.muon import Rates, muon_update
from forerun.train.objective import Outcome
from forerun.train.schedule import learning_rate

ADAM_BETA2 = 0.95
ADAM_EPS = 1e-8
_DECAYED_ROLES = ("matrix", "experts", "head", "router")


class Group(NamedTuple):
    muon: bool
    lr_factor: float
    weight_decay: float


class Totals(NamedTuple):
    """Of a whole step, the same on every rank, and still on the device."""

    finite: Tensor
    loss: Tensor
    grad_norm: Tensor
    balance_loss: Tensor
    tokens: Tensor
    masked_flops: Tensor
    counts_le: Tensor


class Updater:
    def __init__(self, model: LaidOutModel, settings: ResolvedTrain) -> None:
        self._model, self._settings = model, settings
        self._groups: dict[Group, list[Piece]] = defaultdict(list)
        self._moments: dict[str, dict[str, Tensor]] = {}
        self._updates = torch.zeros(1, device=model.mesh.device)  # steps that were not skipped
        for piece in model.pieces:
            group = self._group_of(piece.weight)
            self._groups[group].append(piece)
            kinds = ("momentum",) if group.muon else ("exp_avg", "exp_avg_sq")
            self._moments[piece.weight.name] = {kind: torch.zeros_like(piece.value) for kind in kinds}

    def _group_of(self, weight: Weight) -> Group:
        return Group(
            muon=self._settings.optimizer == "muon" and weight.role in MUON_ROLES,
            lr_factor=self._settings.embedding_lr_factor if weight.role == "embedding" else 1.0,
            weight_decay=self._settings.weight_decay if weight.role in _DECAYED_ROLES else 0.0,
        )

    def parts(self, primary_only: bool = False) -> dict[str, Part]:
        parts = {
            f"{piece.weight.name}.{kind}": Part(moment, piece.box)
            for piece in self._model.pieces
            if piece.primary or not primary_only
            for kind, moment in self._moments[piece.weight.name].items()
        }
        if self._model.mesh.rank == 0 or not primary_only:
            parts["updates"] = Part(self._updates, Box.whole((1,)))
        return parts

    def state_bytes(self) -> int:
        """Masters, gradients and moments."""
        moments = sum(moment.nbytes for kinds in self._moments.values() for moment in kinds.values())
        return moments + sum(2 * piece.value.nbytes for piece in self._model.pieces)

    @torch.no_grad()
    def update(self, step: int, batch: Batch, outcome: Outcome) -> Totals:
        settings = self._settings
        totals, divisor = self._total(batch, outcome)
        # Clipping joins the divisor that the updates apply as they read the gradients, which saves a pass over them.
        if settings.clip_norm:
            divisor = divisor * (totals.grad_norm / settings.clip_norm).clamp(min=1)
        for group, pieces in self._groups.items():
            rates = Rates(learning_rate(settings, step) * group.lr_factor, settings.momentum, group.weight_decay)
            if group.muon:
                momenta, dtype = self._moments_of(pieces, "momentum"), self._model.compute_dtype
                muon_update(pieces, momenta, rates, divisor.float(), totals.finite, dtype)
            else:
                self._adamw([piece for piece in pieces if piece.box.values], rates, divisor.float(), totals.finite)
        self._updates += totals.finite
        self._move_router_biases(totals)
        for piece in self._model.pieces:
            piece.parameter.grad = None
        return totals

    def _total(self, batch: Batch, outcome: Outcome) -> tuple[Totals, Tensor]:
        """Also the share of a full step's tokens that were targets, by which gradients are still to be divided."""
        mesh, loss = self._model.mesh, outcome.loss.double()
        grads = [piece.grad for piece in self._model.pieces if piece.primary and piece.box.values]
        squares = torch.nn.utils.get_total_norm(grads or [loss.new_zeros(1)], foreach=True).double().square()
        # Ranks that differ only in pp, cp or tp have read the same rows.
        speaks = not (mesh.place.pp or mesh.place.cp or mesh.place.tp)
        counted = (loss.new_full((), speaks * float(count)) for count in (batch.target_tokens, batch.masked_flops))
        own = torch.stack((loss, squares, outcome.balance_loss.double(), *counted))
        sums = mesh.world.sum_(torch.cat((own, outcome.counts_le.double().flatten())))
        loss, squares, balance, tokens, masked_flops = sums[:5]
        filled = tokens / (self._settings.global_batch * self._settings.seq_len)
        finite, counts_le = (loss + squares).isfinite(), sums[5:].view(outcome.counts_le.shape)
        totals = Totals(
            finite, loss / tokens, squares.sqrt() / filled, balance / tokens, tokens, masked_flops, counts_le
        )
        return totals, filled

    def _moments_of(self, pieces: list[Piece], kind: str) -> list[Tensor]:
        return [self._moments[piece.weight.name][kind] for piece in pieces]

    def _adamw(self, pieces: list[Piece], rates: Rates, divisor: Tensor, finite: Tensor) -> None:
        adamw(
            [piece.value for piece in pieces],
            [piece.grad for piece in pieces],
            self._moments_of(pieces, "exp_avg"),
            self._moments_of(pieces, "exp_avg_sq"),
            [],
            list(self._updates.repeat(len(pieces))),
            fused=True,
            grad_scale=divisor,
            found_inf=(~finite).float(),
            amsgrad=False,
            beta1=rates.momentum,
            beta2=ADAM_BETA2,
            lr=rates.lr,
            weight_decay=rates.weight_decay,
            eps=ADAM_EPS,
            maximize=False,
        )

    def _move_router_biases(self, totals: Totals) -> None:
        """DeepSeek-V3's balancing (arXiv 2408.15664), once a step, from the whole step's counts."""
        moe = self._model.shape.moe
        if moe and moe.balance == "bias":
            shortfall_le = totals.counts_le.sum(1, keepdim=True) - totals.counts_le * moe.experts
            moves_le = shortfall_le.sign().float() * totals.finite * self._settings.router_bias_rate
            for name, bias in self._model.router_biases.items():
                bias += moves_le[int(name.split(".")[1]) - moe.dense_layers]
