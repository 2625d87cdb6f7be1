"""Attention on a CPU, a strip of queries at a time, over only the keys that the strip sees.

Each strip adds its gradients to its own keys and values. Autograd would pad every one of them to the full length.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Strip(NamedTuple):
    """Consecutive queries, the keys that any of them sees, and 0 or minus infinity for each pair."""

    first_key: int
    end_key: int
    bias_b1qk: Tensor


def strip_attention(q_bthd: Tensor, k_bthd: Tensor, v_bthd: Tensor, strips: list[Strip]) -> Tensor:
    out: Tensor = _StripAttention.apply(q_bthd, k_bthd, v_bthd, strips)
    return out


class _StripAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, strips: list[Strip]) -> Tensor:
        outs, normalisers = [], []
        for queries, (first, end, bias) in zip(q.split([s.bias_b1qk.shape[2] for s in strips], 1), strips, strict=True):
            out, normaliser = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                *(x.transpose(1, 2) for x in (queries, k[:, first:end], v[:, first:end])), attn_mask=bias
            )
            outs.append(out.transpose(1, 2))
            normalisers.append(normaliser)
        out = torch.cat(outs, 1)
        ctx.strips = strips
        ctx.save_for_backward(q, k, v, out, *normalisers)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        q, k, v, out, *normalisers = ctx.saved_tensors
        grad_q, grad_k, grad_v, start = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v), 0
        for (first, end, bias), normaliser in zip(ctx.strips, normalisers, strict=True):
            rows, keys = slice(start, start + bias.shape[2]), slice(first, end)
            parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *(x.transpose(1, 2) for x in (grad[:, rows], q[:, rows], k[:, keys], v[:, keys], out[:, rows])),
                *(normaliser, 0.0, False),
                attn_mask=bias,
            )
            grad_q[:, rows] = parts[0].transpose(1, 2)
            grad_k[:, keys] += parts[1].transpose(1, 2)
            grad_v[:, keys] += parts[2].transpose(1, 2)
            start = rows.stop
        return grad_q, grad_k, grad_v, None
