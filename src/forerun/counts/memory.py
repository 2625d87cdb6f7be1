"""Bytes that training holds on one device: the state exactly, activations as an estimate."""

from forerun.counts.weights import MUON_ROLES, list_weights
from forerun.job.schema import Recompute
from forerun.job.shape import Shape


def state_bytes(shape: Shape, optimizer: str) -> int:
    """FP32 masters, gradients, and one moment under Muon or two under AdamW."""
    return sum(
        4 * weight.count * (3 if optimizer == "muon" and weight.role in MUON_ROLES else 4)
        for weight in list_weights(shape)
    )


def activation_bytes(shape: Shape, tokens: int, value_bytes: int, recompute: Recompute) -> int:
    """What a micro-batch keeps for backward, one layer's gradients in passing, and a chunk of logits."""
    queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    attention = 2 * shape.hidden + (3 + shape.qk_norm) * queries + (2 + shape.qk_norm) * keys
    feed_forward = [2 * shape.hidden + _feed_forward_values(shape, layer) for layer in range(shape.layers)]
    kept = {
        "none": shape.layers * attention + sum(feed_forward),
        "selective": shape.layers * (attention + 2 * shape.hidden) + max(feed_forward),
        "full": shape.layers * shape.hidden + attention + max(feed_forward),
    }[recompute]
    logits = 2 * min(tokens, max(4096, 2**28 // shape.vocab)) * shape.vocab
    return value_bytes * (tokens * (kept + max(feed_forward) + 4 * shape.hidden) + logits)


def _feed_forward_values(shape: Shape, layer: int) -> int:
    moe = shape.moe_of(layer)
    if moe is None:
        return 3 * shape.ffn_hidden
    return moe.top_k * (shape.hidden + 3 * moe.expert_hidden) + 3 * moe.shared_hidden + 4 * moe.experts
