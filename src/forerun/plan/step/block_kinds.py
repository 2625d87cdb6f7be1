"""The kinds of block that a step is priced by."""

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from forerun.arch.activations import Saved, saved_values
from forerun.arch.flops import causal_pairs
from forerun.arch.layers import LayerSpec, layer_kinds, layer_specs, mtp_layer_specs
from forerun.arch.parameter_spec import ParameterSpec
from forerun.arch.parameters import block_parameters
from forerun.arch.parts import AttentionHeads
from forerun.job.shape import Shape


class BlockKind(NamedTuple):
    """Layers with the same weights and saved values. Their windows may differ, and are averaged."""

    layer: LayerSpec  # the first of them
    indices: tuple[int, ...]  # layers of multi-token prediction follow the model's own
    weights: list[ParameterSpec]
    saved: Saved
    heads: AttentionHeads | None
    pair_flops: dict[int, float]  # of a query and a key in the mean block, by the limit on a query's keys

    @property
    def other_input_values(self) -> int:
        """Those that it takes beside one residual stream, which stay even if it is recomputed."""
        return self.layer.embedding_dim + (self.layer.streams - 1) * self.layer.hidden

    @property
    def total_pair_flops(self) -> float:
        return sum(self.pair_flops.values())

    def mean_keys(self, seq_len: int) -> float:
        """The keys that a query sees, averaged over positions and weighted by their FLOPs."""
        flops = sum(flops * causal_pairs(max_keys, seq_len) for max_keys, flops in self.pair_flops.items())
        return flops / seq_len / self.total_pair_flops


@lru_cache(maxsize=64)
def block_kinds(shape: Shape) -> tuple[BlockKind, ...]:
    layers = layer_specs(shape) + mtp_layer_specs(shape)
    costs = {layer: _cost_key(layer) for layer, _ in layer_kinds(shape)}
    indices_by_cost: dict[object, list[int]] = {}
    for index, layer in enumerate(layers):
        indices_by_cost.setdefault(costs[layer], []).append(index)
    return tuple(_block_kind(shape, layers, indices) for indices in indices_by_cost.values())


def _cost_key(layer: LayerSpec) -> object:
    return frozenset(layer.parameters()), saved_values(layer), layer.mixer and layer.mixer.state_flops


def _block_kind(shape: Shape, layers: tuple[LayerSpec, ...], indices: list[int]) -> BlockKind:
    flops_by_limit: Counter[int] = Counter()
    for index in indices:
        mixer = layers[index].mixer
        for flops, max_keys in mixer.key_costs if mixer else ():
            flops_by_limit[max_keys] += flops
    first = layers[indices[0]]
    return BlockKind(
        layer=first,
        indices=tuple(indices),
        weights=block_parameters(first, shape.lora),
        saved=saved_values(first),
        heads=first.mixer.attention_heads if first.mixer else None,
        pair_flops={max_keys: flops / len(indices) for max_keys, flops in flops_by_limit.items()},
    )
