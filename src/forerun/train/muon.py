"""Muon: Nesterov momentum, orthogonalised by Newton-Schulz iteration (Jordan and others, 2024).

Matrices of one size are iterated as a batch, stacked experts included; where they are split over ranks, each rank
takes some of them whole. Updates are scaled to the size of AdamW's (arXiv 2502.16982), so that one learning rate
means about the same under both.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.counts.memory import UPDATE_CHUNK_VALUES
from forerun.parallel.pieces import Piece, Spread, on_whole_matrices
from forerun.train.residence import Residence, Slice, slices_of

_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ADAMW_UPDATE_RMS = 0.2


class Rates(NamedTuple):
    lr: float
    momentum: float
    weight_decay: float


def orthogonalise(x_nrc: Tensor) -> Tensor:
    if x_nrc.shape[1] > x_nrc.shape[2]:
        return orthogonalise(x_nrc.mT).mT
    a, b, c = _QUINTIC
    norms = torch.linalg.vector_norm(x_nrc, dim=(1, 2), keepdim=True, dtype=torch.float32)
    x: Tensor = (x_nrc / norms.clamp(min=1e-12)).to(x_nrc.dtype)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _batches(pieces: list[Piece], moments: list[tuple[Tensor, ...]]) -> Iterator[tuple[Piece, list[Slice]]]:
    """Each with one of its pieces. Batches depend on whole sizes alone, so ranks that share matrices form the same."""
    waiting: dict[Spread, tuple[Piece, list[Slice]]] = {}
    for piece, kept in zip(pieces, moments, strict=True):
        spread, chunk_values = piece.spread, UPDATE_CHUNK_VALUES[piece.resident.device.type]
        most = piece.sharers.size * max(1, chunk_values // math.prod(spread.size))
        for part in slices_of(piece, kept, (1, *piece.box.size)[-3:], most):
            if spread in waiting and sum(len(other.value) for other in waiting[spread][1]) + len(part.value) > most:
                yield waiting.pop(spread)
            waiting.setdefault(spread, (piece, []))[1].append(part)
    yield from waiting.values()


def muon_update(
    pieces: list[Piece],
    moments: list[tuple[Tensor, ...]],
    residence: Residence,
    rates: Rates,
    grad_divisor: Tensor,
    finite: Tensor,
    dtype: torch.dtype,
) -> None:
    """Changes nothing unless `finite`. The iteration runs on that tensor's device, wherever the rest does."""
    batches = list(_batches(pieces, moments))
    for batch, (piece, _) in zip(residence.visit([batch for _, batch in batches]), batches, strict=True):
        here, lengths = batch[0].value.device, [len(part.value) for part in batch]
        applied = finite.float().to(here)
        decay, blend = 1 - rates.lr * rates.weight_decay * applied, (1 - rates.momentum) * applied
        stacked = (
            torch.cat([part.grad for part in batch]).div_(grad_divisor.to(here)).nan_to_num_(0, 0, 0).mul_(applied)
        )
        for part, grad in zip(batch, stacked.split(lengths), strict=True):
            grad.lerp_(part.moments[0].lerp_(grad, blend), rates.momentum)
        directions = on_whole_matrices(orthogonalise, stacked.to(finite.device, dtype), piece.sharers, piece.spread)
        step_size = -rates.lr * _ADAMW_UPDATE_RMS * math.sqrt(max(piece.spread.size)) * applied
        for part, direction in zip(batch, directions.to(here).split(lengths), strict=True):
            part.value.mul_(decay).addcmul_(direction, step_size)
