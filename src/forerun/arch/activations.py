"""The values that a block keeps for backward, for each token, by how a layout splits them."""

import math
from typing import NamedTuple

from forerun.arch.feed_forward import MlpSpec
from forerun.arch.layers import LayerSpec
from forerun.job.layout import Layout
from forerun.job.shape import Shape

# Recomputing pointwise results takes a time that grows with the width, and a block's products one with its square.
_MIN_WIDTH_TO_RECOMPUTE_POINTWISE = 3072
# Of each wide tensor in a slice of a feed-forward layer: 9,362 tokens of an 8B model, which still fill a GPU.
MAX_SLICE_VALUES = 2**27


class Saved(NamedTuple):
    stream: int  # of each half: its input, and the same again after the norm
    attention: int  # all that the mixer keeps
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


def saved_values(layer: LayerSpec) -> Saved:
    # A second norm in each half keeps one more input, which tensor parallelism splits as it does the inner values.
    second_norm = layer.hidden if layer.has_pre_norms and layer.has_post_norms else 0
    around_part = second_norm + (layer.streams - 1) * layer.hidden
    mixer = layer.mixer.saved_values + around_part if layer.mixer else 0
    around_embedding = 2 * layer.hidden + 3 * layer.embedding_dim if layer.embedding_dim else 0
    part = layer.feed_forward
    if part is None:
        return Saved(layer.hidden, mixer, 0, 0, 0)
    if isinstance(part, MlpSpec):
        return Saved(layer.hidden, mixer, part.saved_values + around_part + around_embedding, 0, 0)
    shared = part.shared_saved_values + around_part + around_embedding
    return Saved(layer.hidden, mixer, shared, part.routed_saved_values, part.routing_saved_values)
