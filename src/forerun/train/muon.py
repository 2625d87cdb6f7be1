"""Muon: Nesterov momentum, orthogonalised by Newton-Schulz iteration (Jordan and others, 2024).

Matrices of one size are iterated as a batch, stacked experts included. Updates are scaled to the size of AdamW's
(arXiv 2502.16982), so that one learning rate means about the same under both.
"""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

_QUINTIC = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ADAMW_UPDATE_RMS = 0.2
# Bounds the working memory: a batch stays in a CPU's cache, and fills a GPU.
_BATCH_VALUES = {"cpu": 2**20, "cuda": 2**27}


def orthogonalise(x_nrc: Tensor, dtype: torch.dtype) -> Tensor:
    if x_nrc.shape[1] > x_nrc.shape[2]:
        return orthogonalise(x_nrc.mT, dtype).mT
    a, b, c = _QUINTIC
    x: Tensor = (x_nrc / torch.linalg.vector_norm(x_nrc, dim=(1, 2), keepdim=True).clamp(min=1e-12)).to(dtype)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _batches(weights: list[Tensor], momenta: list[Tensor]) -> Iterator[list[tuple[Tensor, ...]]]:
    """Views of weight, gradient and momentum as stacks of matrices, grouped by size."""
    waiting: dict[torch.Size, list[tuple[Tensor, ...]]] = defaultdict(list)
    for weight, momentum in zip(weights, momenta, strict=True):
        assert weight.grad is not None
        size = weight.shape[-2:]
        most = max(1, _BATCH_VALUES[weight.device.type] // size.numel())
        for part in zip(*(x.view(-1, *size).split(most) for x in (weight, weight.grad, momentum)), strict=True):
            if sum(len(other[0]) for other in waiting[size]) + len(part[0]) > most:
                yield waiting.pop(size)
            waiting[size].append(part)
    yield from waiting.values()


def muon_update(
    weights: list[Tensor],
    momenta: list[Tensor],
    lr: float,
    beta: float,
    weight_decay: float,
    grad_divisor: Tensor,
    finite: Tensor,
    dtype: torch.dtype,
) -> None:
    """Changes nothing unless `finite`, which is decided on the device."""
    applied = finite.float()
    decay, blend = 1 - lr * weight_decay * applied, (1 - beta) * applied
    for batch in _batches(weights, momenta):
        stacked = torch.cat([grad for _, grad, _ in batch]).div_(grad_divisor).nan_to_num_(0, 0, 0).mul_(applied)
        lengths = [len(weight) for weight, _, _ in batch]
        for (_, _, momentum), grad in zip(batch, stacked.split(lengths), strict=True):
            grad.lerp_(momentum.lerp_(grad, blend), beta)
        step_size = -lr * _ADAMW_UPDATE_RMS * max(stacked.shape[1:]) ** 0.5 * applied
        for (weight, _, _), direction in zip(batch, orthogonalise(stacked, dtype).split(lengths), strict=True):
            weight.mul_(decay).addcmul_(direction, step_size)
