"""A narrower or wider model of the same design."""

import math
from contextlib import suppress

from forerun.arch import flops_per_token
from forerun.arch.families import family_of
from forerun.core.errors import InputError
from forerun.job.load import Table
from forerun.job.schema import ModelSpec
from forerun.job.shape import Shape, complete_shape

_NARROWEST, _WIDTH_RANGE = 16, 32


def model_of_width(given: ModelSpec, shape: Shape, hidden: int) -> Table:
    """`given` has its preset expanded, and completes to `shape`. Keys that it leaves unset follow their own rules."""
    keys, factor = given.model_dump(mode="json", exclude_none=True, exclude={"like"}), hidden / shape.hidden
    keys["hidden"] = hidden
    for table, key in (
        (keys, "ffn_hidden"),
        *((keys.get("moe", {}), key) for key in ("expert_hidden", "shared_hidden")),
    ):
        if table.get(key):
            table[key] = 8 * max(1, round(table[key] * factor / 8))
    if keys.keys() & {"heads", "kv_heads", "head_dim"}:
        group, heads = shape.heads // shape.kv_heads, max(1, round(shape.heads * factor))
        keys["kv_heads"] = max(1, round(heads / group))
        keys |= {"heads": heads if heads < group else keys["kv_heads"] * group, "head_dim": shape.head_dim}
    if "layers" in keys:  # depth grows with width as in Forerun's default shapes
        keys["layers"] = layers = max(min(2, shape.layers), round(shape.layers * factor**0.75))
        for key in keys.keys() & {"global_layers", "nope_layers"}:
            keys[key] = [layer for layer in keys[key] if layer < layers]
        if keys.get("moe", {}).get("dense_layers"):
            keys["moe"]["dense_layers"] = min(keys["moe"]["dense_layers"], layers - 1)
    return keys


def _sizes(given: ModelSpec, shape: Shape, seq_len: int) -> dict[int, float]:
    """By width, the FLOPs per token of each model that can be built, over those of `shape`."""
    sizes = {}
    for hidden in _widths(shape.hidden):
        with suppress(InputError):
            keys = model_of_width(given, shape, hidden) | {"vocab": shape.vocab, "context": shape.context}
            family_of(other := complete_shape(ModelSpec.model_validate(keys)))
            sizes[hidden] = flops_per_token(other, seq_len) / flops_per_token(shape, seq_len)
    return sizes


def model_of_size(given: ModelSpec, shape: Shape, seq_len: int, size: float) -> Table:
    """The model whose FLOPs per token are nearest to `size` times those of `shape`."""
    sizes = _sizes(given, shape, seq_len)
    hidden = min(sizes, key=lambda width: abs(math.log(sizes[width] / size)), default=shape.hidden)
    return model_of_width(given, shape, hidden)


def size_at_width(given: ModelSpec, shape: Shape, seq_len: int, least_hidden: int) -> float:
    """The size of the smallest model that is at least this wide, and at most 1."""
    return min([1.0, *(size for width, size in _sizes(given, shape, seq_len).items() if width >= least_hidden)])


def _widths(own: int) -> list[int]:
    """Four to each doubling, and all multiples of 16."""
    widths = {quarters << power for power in range(2, 18) for quarters in (4, 5, 6, 7)}
    near = (width for width in widths if width % _NARROWEST == 0 and own / _WIDTH_RANGE <= width <= 4 * own)
    return [own, *sorted(near)]
