"""Attention on a CPU, a strip of queries at a time, over only the keys that the strip sees.

Batched products over grouped heads beat the flash kernel at these sizes. A short strip's probabilities are kept for
backward and a long one's are recomputed, so memory stays linear in the sequence length.
"""

from typing import Any

import torch
from torch import Tensor

from forerun.arch.attention import KEPT_STRIP_KEYS
from forerun.model.strips import Strip, bias_of, key_count


def strip_attention(
    q_bthd: Tensor, k_bthd: Tensor, v_bthd: Tensor, strips: list[Strip], sinks_h: Tensor | None
) -> Tensor:
    # Scores need FP32's digits, whatever the precision of the rest.
    out: Tensor = _StripAttention.apply(q_bthd.float(), k_bthd.float(), v_bthd.float(), strips, sinks_h)
    return out.to(q_bthd.dtype)


def _by_key_head(x_bthd: Tensor, kv_heads: int) -> Tensor:
    """A matrix for each sequence and key head. The query heads that share it lie side by side in its rows."""
    by_head = torch.unflatten(x_bthd, 2, (kv_heads, -1)).transpose(1, 2)
    return by_head.reshape(len(x_bthd) * kv_heads, -1, x_bthd.shape[3])


def _write_back(x_bthd: Tensor, by_key_head: Tensor) -> None:
    sequences, tokens, _, head_dim = x_bthd.shape
    source = by_key_head.view(sequences, len(by_key_head) // sequences, tokens, -1, head_dim).transpose(1, 2)
    x_bthd.view(source.shape).copy_(source)


def _select(by_key_head: Tensor, keys: slice | Tensor) -> Tensor:
    return by_key_head[:, keys] if isinstance(keys, slice) else by_key_head.index_select(1, keys)


def _add_to_(by_key_head: Tensor, keys: slice | Tensor, added: Tensor, scale: float = 1) -> None:
    if isinstance(keys, slice):
        by_key_head[:, keys].add_(added, alpha=scale)
    else:
        by_key_head.index_add_(1, keys, added, alpha=scale)


def _probabilities(queries: Tensor, keys: Tensor, strip: Strip, sinks_h: Tensor | None) -> Tensor:
    bias_b1qk = bias_of(strip)
    sequences, _, tokens, width = bias_b1qk.shape
    scores = queries @ keys.mT
    grouped = scores.view(sequences, len(scores) // sequences, tokens, -1, width)
    torch.add(bias_b1qk[:, :, :, None], grouped, alpha=queries.shape[-1] ** -0.5, out=grouped)
    if sinks_h is None:
        return torch.softmax(scores, -1, out=scores)
    max_scores = grouped.amax(-1, keepdim=True)
    torch.softmax(scores, -1, out=scores)
    logsumexp = max_scores - grouped.amax(-1, keepdim=True).log_()
    grouped *= logsumexp.sub_(sinks_h.view(grouped.shape[1], 1, -1, 1)).sigmoid_()
    return scores


class _StripAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q_bthd: Tensor, k_bthd: Tensor, v_bthd: Tensor, strips: list[Strip], sinks_h: Tensor | None
    ) -> Tensor:
        kv_heads = k_bthd.shape[2]
        lengths = [strip.query_count for strip in strips]
        k = _by_key_head(k_bthd, kv_heads)
        v = _by_key_head(v_bthd, kv_heads)
        out_bthd = q_bthd.new_empty(*q_bthd.shape[:3], v_bthd.shape[3])
        saved: list[Tensor | None] = []
        for q, out, strip in zip(q_bthd.split(lengths, 1), out_bthd.split(lengths, 1), strips, strict=True):
            queries = _by_key_head(q, kv_heads).contiguous()
            probabilities = _probabilities(queries, _select(k, strip.keys), strip, sinks_h)
            _write_back(out, probabilities @ _select(v, strip.keys))
            saved += [queries, probabilities if key_count(strip.keys) <= KEPT_STRIP_KEYS else None]
        ctx.strips = strips
        ctx.lengths = lengths
        ctx.save_for_backward(k, v, sinks_h, *saved)
        return out_bthd

    @staticmethod
    def backward(ctx: Any, grad_bthd: Tensor) -> tuple[Tensor, Tensor, Tensor, None, Tensor | None]:
        k, v, sinks_h, *saved = ctx.saved_tensors
        sequences = len(grad_bthd)
        kv_heads = len(k) // sequences
        grad_q = grad_bthd.new_empty(*grad_bthd.shape[:3], k.shape[-1])
        grad_k = torch.zeros_like(k)
        grad_v = torch.zeros_like(v)
        grad_sinks = None if sinks_h is None else torch.zeros_like(sinks_h)
        rows = zip(grad_bthd.split(ctx.lengths, 1), grad_q.split(ctx.lengths, 1), strict=True)
        scale = k.shape[-1] ** -0.5
        for (grad, own_grad_q), strip, queries, kept in zip(rows, ctx.strips, saved[::2], saved[1::2], strict=True):
            grad = _by_key_head(grad, kv_heads)
            seen = strip.keys
            keys = _select(k, seen)
            probabilities = _probabilities(queries, keys, strip, sinks_h) if kept is None else kept
            _add_to_(grad_v, seen, probabilities.mT @ grad)
            grad_scores = torch.ops.aten._softmax_backward_data(grad @ _select(v, seen).mT, probabilities, -1, k.dtype)
            _write_back(own_grad_q, (grad_scores @ keys).mul_(scale))
            _add_to_(grad_k, seen, grad_scores.mT @ queries, scale)
            if grad_sinks is not None:  # the gradients of a softmax's inputs sum to zero
                grad_sinks -= grad_scores.sum(-1).view(sequences, kv_heads, strip.query_count, -1).sum((0, 2)).flatten()
        grad_k, grad_v = (x.unflatten(0, (sequences, -1)).transpose(1, 2).contiguous() for x in (grad_k, grad_v))
        return grad_q, grad_k, grad_v, None, grad_sinks
