"""Move tokens to their experts, run the experts, and bring the results back. No token is dropped.

Both moves are gathers, forward and backward, so there are no atomic adds and the sums have one order.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.model.kernels import hand_tuned
from forerun.model.kernels.matmul import ONEDNN_IS_FASTER, times_transposed
from forerun.model.kernels.pointwise import swiglu_gradients

# grouped_mm's kernel is for BF16, and needs rows that are a multiple of 16 bytes.
_GROUPED_ALIGNMENT = 8


class Routes(NamedTuple):
    """Token t's j-th choice sits in row `rows_nk[t, j]` of the rows sorted by expert; `choices_r` is the inverse."""

    rows_nk: Tensor
    choices_r: Tensor


def sort_by_expert(experts_nk: Tensor) -> Routes:
    choices_r = experts_nk.flatten().to(torch.int16).argsort(stable=True)
    rows = torch.empty_like(choices_r).scatter_(0, choices_r, torch.arange(len(choices_r), device=choices_r.device))
    return Routes(rows.view_as(experts_nk), choices_r)


def _sum_rows(x_rd: Tensor, rows_nk: Tensor, weights_nk: Tensor | None = None) -> Tensor:
    if hand_tuned(x_rd):
        return F.embedding_bag(rows_nk, x_rd, mode="sum", per_sample_weights=weights_nk)
    chosen_nkd = x_rd[rows_nk].float()
    return (chosen_nkd if weights_nk is None else chosen_nkd * weights_nk[..., None]).sum(1).to(x_rd.dtype)


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_nd: Tensor, rows_nk: Tensor, choices_r: Tensor) -> Tensor:
        ctx.save_for_backward(rows_nk)
        return x_nd.index_select(0, choices_r // rows_nk.shape[1])

    @staticmethod
    def backward(ctx: Any, grad_rd: Tensor) -> tuple[Tensor, None, None]:
        return _sum_rows(grad_rd, ctx.saved_tensors[0]), None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y_rd: Tensor, rows_nk: Tensor, choices_r: Tensor) -> Tensor:
        ctx.save_for_backward(choices_r // rows_nk.shape[1])
        return _sum_rows(y_rd, rows_nk)

    @staticmethod
    def backward(ctx: Any, grad_nd: Tensor) -> tuple[Tensor, None, None]:
        return grad_nd.index_select(0, ctx.saved_tensors[0]), None, None


def dispatch(x_nd: Tensor, routes: Routes) -> Tensor:
    x_rd: Tensor = _Dispatch.apply(x_nd, *routes)
    return x_rd


def combine(y_rd: Tensor, routes: Routes) -> Tensor:
    y_nd: Tensor = _Combine.apply(y_rd, *routes)
    return y_nd


def run_experts(x_rd: Tensor, weights_r: Tensor, counts_e: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """Each expert's SwiGLU on its `counts_e` rows, scaled by the router's weights.

    The scaling comes before the down projection, so that the experts' outputs need not be kept for backward.
    """
    gate, up, down = gate.to(x_rd.dtype), up.to(x_rd.dtype), down.to(x_rd.dtype)
    if x_rd.dtype != torch.bfloat16 or any(size % _GROUPED_ALIGNMENT for size in gate.shape[1:]):
        y_rd: Tensor = _one_by_one(x_rd, weights_r, counts_e, gate, up, down)
        return y_rd
    ends = counts_e.cumsum(0, dtype=torch.int32)
    inner = F.silu(F.grouped_mm(x_rd, gate.mT, offs=ends)) * F.grouped_mm(x_rd, up.mT, offs=ends)
    return F.grouped_mm((inner * weights_r[:, None]).to(x_rd.dtype), down.mT, offs=ends)


@torch.compiler.disable  # or each new routing would be compiled anew
def _one_by_one(x_rd: Tensor, weights_r: Tensor, counts_e: Tensor, *matrices: Tensor) -> Any:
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
