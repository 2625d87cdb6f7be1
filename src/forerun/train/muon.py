"""Muon: Nesterov momentum, orthogonalised by Newton-Schulz iteration (Jordan and others, 2024).

Matrices of one size are iterated as a batch, stacked experts included; where they are split over ranks, each rank
takes some of them whole. Updates are scaled to the size of AdamW's (arXiv 2502.16982), so that one learning rate
means about the same under both.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from forerun.parallel.pieces import Piece, Spread, on_whole_matrices

_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ADAMW_UPDATE_RMS = 0.2
# Bounds a rank's working memory: a batch stays in a CPU's cache, and fills a GPU.
_BATCH_VALUES = {"cpu": 2**20, "cuda": 2**27}


class Rates(NamedTuple):
    lr: float
    momentum: float
    weight_decay: float


class _Matrices(NamedTuple):
    """Views of some of a piece's matrices."""

    piece: Piece
    value: Tensor
    grad: Tensor
    momentum: Tensor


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


def _batches(pieces: list[Piece], momenta: list[Tensor]) -> Iterator[list[_Matrices]]:
    """Batches depend on whole sizes alone, so the ranks that share matrices form the same ones."""
    waiting: dict[Spread, list[_Matrices]] = defaultdict(list)
    for piece, momentum in zip(pieces, momenta, strict=True):
        spread = piece.spread
        most = piece.sharers.size * max(1, _BATCH_VALUES[momentum.device.type] // math.prod(spread.size))
        stacks = (x if x.ndim == 3 else x[None] for x in (piece.value, piece.grad, momentum))
        for part in map(partial(_Matrices, piece), *(stack.split(most) for stack in stacks)):
            if sum(len(other.value) for other in waiting[spread]) + len(part.value) > most:
                yield waiting.pop(spread)
            waiting[spread].append(part)
    yield from waiting.values()


def muon_update(
    pieces: list[Piece], momenta: list[Tensor], rates: Rates, grad_divisor: Tensor, finite: Tensor, dtype: torch.dtype
) -> None:
    """Changes nothing unless `finite`, which is decided on the device."""
    applied = finite.float()
    decay, blend = 1 - rates.lr * rates.weight_decay * applied, (1 - rates.momentum) * applied
    for batch in _batches(pieces, momenta):
        piece, lengths = batch[0].piece, [len(part.value) for part in batch]
        stacked = torch.cat([part.grad for part in batch]).div_(grad_divisor).nan_to_num_(0, 0, 0).mul_(applied)
        for part, grad in zip(batch, stacked.split(lengths), strict=True):
            grad.lerp_(part.momentum.lerp_(grad, blend), rates.momentum)
        directions = on_whole_matrices(orthogonalise, stacked.to(dtype), piece.sharers, piece.spread)
        step_size = -rates.lr * _ADAMW_UPDATE_RMS * math.sqrt(max(piece.spread.size)) * applied
        for part, direction in zip(batch, directions.split(lengths), strict=True):
            part.value.mul_(decay).addcmul_(direction, step_size)
