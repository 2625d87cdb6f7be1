"""The values that a block keeps for backward, for each token, by how a layout splits them."""

import math
from typing import NamedTuple

from forerun.arch.flops import value_dim
from forerun.job.layout import Layout
from forerun.job.shape import Shape, departures_of

# Recomputing pointwise results takes a time that grows with the width, and a block's products one with its square.
_MIN_WIDTH_TO_RECOMPUTE_POINTWISE = 3072
# Of each wide tensor in a slice of a feed-forward layer: 9,362 tokens of an 8B model, which still fill a GPU.
MAX_SLICE_VALUES = 2**27


class Saved(NamedTuple):
    stream: int  # of each half: its input, and the same again after the norm
    attention: int  # queries, keys, values and output, with the inputs of QK norms
    inner: int  # of the dense or shared feed-forward layer
    routed_inner: int
    routed_rows: int  # the copies of a token that go to its experts, and the router's scores


def recomputes_pointwise(shape: Shape) -> bool:
    """Whether a compiled block recomputes its norms and its SwiGLU product in backward, instead of saving them."""
    return shape.lora is not None or shape.hidden >= _MIN_WIDTH_TO_RECOMPUTE_POINTWISE


def feed_forward_slices(shape: Shape, layout: Layout, micro_batch_tokens: int) -> int:
    """The number of slices of tokens that a dense feed-forward layer runs on. They save memory only if recomputed."""
    if layout.recompute == "none":
        return 1
    slices = math.ceil(micro_batch_tokens * shape.ffn_hidden / (layout.tp * layout.cp * MAX_SLICE_VALUES))
    # Each slice has its own gradients of trained weights, which take back most of what two slices save.
    return slices if slices > (1 if shape.lora else 2) else 1


def saved_values(shape: Shape, layer: int) -> Saved:
    departures, moe = departures_of(shape), shape.moe_of(layer)
    query_key = shape.head_dim * (2 if shape.qk_norm or departures.wide_qk_norm else 1)
    attention = (shape.heads + shape.kv_heads) * (query_key + value_dim(shape))
    if latent := departures.latent:
        attention += 2 * (latent.query_rank + latent.kv_rank)
    # A second norm in each half keeps one more input, which tensor parallelism splits as it does the inner values.
    second_norm = shape.hidden * (shape.has_pre_norms and shape.has_post_norms)
    attention += second_norm
    copies = 2 if departures.plain_mlp else 3
    if moe is None:
        return Saved(shape.hidden, attention, copies * shape.ffn_hidden + second_norm, 0, 0)
    routed_rows = moe.top_k * shape.hidden + 4 * moe.experts
    return Saved(
        shape.hidden, attention, copies * moe.shared_hidden, copies * moe.top_k * moe.expert_hidden, routed_rows
    )
