"""Run the experts one after another, where there is no grouped matrix multiplication. It reads the counts once."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.model.kernels.matmul import ONEDNN_IS_FASTER, times_transposed
from forerun.model.kernels.pointwise import swiglu_gradients


@torch.compiler.disable  # or each new routing would be compiled anew
def run_expert_loop(x_rd: Tensor, weights_r: Tensor, counts_e: Tensor, *matrices: Tensor) -> Any:
    return _ExpertByExpert.apply(x_rd, weights_r.to(x_rd.dtype), counts_e.tolist(), *matrices)


def _spans(counts: list[int]) -> Iterator[tuple[int, slice, slice, slice]]:
    """For each expert: its rows, a slightly wider window, and its rows within that window.

    oneDNN generates a kernel for each number of rows, so windows come in few sizes. Their extra rows are discarded.
    """
    total, start = sum(counts), 0
    for expert, count in enumerate(counts):
        step = max(16, 1 << max(0, count.bit_length() - 5)) if ONEDNN_IS_FASTER else 1
        size = min(total, -(-count // step) * step)
        first = min(start, total - size)
        yield (
            expert,
            slice(start, start + count),
            slice(first, first + size),
            slice(start - first, start - first + count),
        )
        start += count


class _ExpertByExpert(torch.autograd.Function):
    """One expert at a time, while its rows are in the cache."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor, counts: list[int], gate: Tensor, up: Tensor, down: Tensor
    ) -> Tensor:
        y, saved = torch.empty_like(x), []
        for expert, rows, window, own in _spans(counts):
            gated, upped = times_transposed(x[window], gate[expert]), times_transposed(x[window], up[expert])
            inner = F.silu(gated).mul_(upped).mul_(weights[window, None])
            y[rows] = times_transposed(inner, down[expert])[own]
            saved += [gated, upped]
        ctx.counts = counts
        ctx.save_for_backward(x, weights, gate, up, down, *saved)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, gate, up, down, *saved = ctx.saved_tensors
        grad_x, grad_weights, grad_gate, grad_up, grad_down = map(torch.empty_like, (x, weights, gate, up, down))
        for expert, rows, window, own in _spans(ctx.counts):
            gated, upped, scale = saved[2 * expert], saved[2 * expert + 1], weights[window, None]
            activated = F.silu(gated)
            inner = activated * upped
            grad_inner = times_transposed(grad_y[window], down[expert].T)
            grad_weights[rows] = (grad_inner * inner).sum(1)[own]
            grad_gated, grad_upped = swiglu_gradients(grad_inner.mul_(scale), gated, upped, activated)
            torch.mm(grad_y[rows].T, inner.mul_(scale)[own], out=grad_down[expert])
            torch.mm(grad_gated[own].T, x[rows], out=grad_gate[expert])
            torch.mm(grad_upped[own].T, x[rows], out=grad_up[expert])
            through_gate = times_transposed(grad_gated, gate[expert].T)
            torch.add(through_gate[own], times_transposed(grad_upped, up[expert].T)[own], out=grad_x[rows])
        return grad_x, grad_weights, None, grad_gate, grad_up, grad_down
