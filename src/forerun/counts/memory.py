"""Bytes that training holds on one device: the state exactly, activations as an estimate."""

from forerun.counts.boxes import computed_box, held_box, rank_weights, tensor_split_dim
from forerun.counts.weights import MUON_ROLES, params_total
from forerun.job.diloco_spec import DilocoSpec
from forerun.job.layout import Layout, Place
from forerun.job.schema import Recompute
from forerun.job.shape import Shape

_ONE_PROCESS = Layout()
# Muon, and an offloaded AdamW, take this many values at a time: what stays in a CPU's cache, or fills a GPU.
UPDATE_CHUNK_VALUES = {"cpu": 2**20, "cuda": 2**27}


def state_bytes(shape: Shape, optimizer: str, layout: Layout = _ONE_PROCESS, seq_len: int = 1, rank: int = 0) -> int:
    """A rank's FP32 masters and gradients, and one moment under Muon or two under AdamW."""
    place = layout.place_of(rank)
    return sum(
        4 * held_box(weight, layout, place).values * (3 if optimizer == "muon" and weight.role in MUON_ROLES else 4)
        for weight in rank_weights(shape, layout, seq_len, place)
    )


def resident_bytes(shape: Shape, layout: Layout, seq_len: int, place: Place, value_bytes: int) -> int:
    """Under offload, the weights that stay on a rank's device. Its host stages gradients in as many bytes again."""
    return sum(
        held_box(weight, layout, place).values * (4 if tensor_split_dim(weight) is None else value_bytes)
        for weight in rank_weights(shape, layout, seq_len, place)
    )


def outer_state_bytes(shape: Shape, diloco: DilocoSpec) -> int:
    """On the host of a DiLoCo worker's first rank: shared weights, their momentum, and what a delta leaves behind."""
    copies = 2 + (diloco.compression == "int4") + (diloco.fragments > 1) / diloco.fragments
    return round(4 * params_total(shape) * copies)


def logits_chunk_rows(vocab: int, for_gpu_backward: bool) -> int:
    """A CPU's chunk fits its cache. A GPU's is long enough for summing the head's gradient to cost little."""
    return max(4096, 2**28 // vocab) if for_gpu_backward else max(512, 2**21 // vocab)


def working_copy_bytes(shape: Shape, layout: Layout, seq_len: int, place: Place, value_bytes: int) -> int:
    """Weights gathered or cast for computing, and gradients that are not yet sharded."""
    values = [computed_box(weight, layout, place).values for weight in rank_weights(shape, layout, seq_len, place)]
    if layout.shards == 1:
        return sum(values) * value_bytes * (value_bytes < 4 and layout.offload == "none")
    if layout.sharding in ("zero1", "zero2"):
        return sum(values) * (value_bytes + 4 * (layout.sharding == "zero1"))
    # The two tables, the layer at work and the one being fetched, each with a gradient.
    return (2 * max(values) + 2 * sum(values) * layout.pp // shape.layers) * (value_bytes + 4)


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
    logits = 2 * min(tokens, logits_chunk_rows(shape.vocab, True)) * shape.vocab
    return value_bytes * (tokens * (kept + max(feed_forward) + 4 * shape.hidden) + logits)


def _feed_forward_values(shape: Shape, layer: int) -> int:
    moe = shape.moe_of(layer)
    if moe is None:
        return 3 * shape.ffn_hidden
    return moe.top_k * (shape.hidden + 3 * moe.expert_hidden) + 3 * moe.shared_hidden + 4 * moe.experts
