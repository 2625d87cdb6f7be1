"""Model FLOPs of training: matrix multiplications only, forward and backward.

Recompute, the optimizer, norms, activations and the input embedding are left out, so that nothing a trainer does
to itself can raise its MFU. The 6 FLOPs a parameter are those of PaLM (arXiv 2204.02311, appendix B).
"""

from collections import Counter
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from forerun.arch.parameters import LOW_RANK_ADAPTERS, ParameterSpec, active_values, block_parameters, counted_specs
from forerun.job.shape import Shape, departures_of

FLOP_FORMULA = (
    "FLOPs per token = 6 x active matrix parameters (head in, input embedding out) "
    "+ 12 x heads x head_dim x the keys that a token attends to, summed over layers. "
    "Under LoRA, a frozen matrix parameter counts 4 and an adapter's 6"
)


def value_dim(shape: Shape) -> int:
    latent = departures_of(shape).latent
    return latent.value_dim if latent else shape.head_dim


def _matrix_flops(shape: Shape, counted: Iterable[tuple[int, ParameterSpec]]) -> int:
    """Per token. A frozen matrix needs no gradient of its own, which saves a third."""
    total = 0
    for times, spec in counted:
        if spec.role in LOW_RANK_ADAPTERS:
            routed = shape.moe if spec.role == "expert_adapter" else None
            total += 6 * times * (spec.count // routed.experts * routed.top_k if routed else spec.count)
        else:
            total += (6 if spec.trainable else 4) * times * active_values(shape, [spec], matrices_only=True)
    return total


@lru_cache(maxsize=64)
def _model_matrix_flops(shape: Shape) -> int:
    return _matrix_flops(shape, counted_specs(shape))


def _flops(shape: Shape, matrix_flops: int, tokens: int, attention_pairs: int) -> int:
    return matrix_flops * tokens + 6 * shape.heads * (shape.head_dim + value_dim(shape)) * attention_pairs


def _layers_by_window(shape: Shape) -> Counter[int]:
    windowed = shape.layers - len(shape.global_layers) if shape.window else 0
    return Counter({0: shape.layers - windowed}) + Counter({shape.window: windowed})


def _causal_pairs(window: int, seq_len: int) -> int:
    """Query-key pairs of one layer and sequence. A window of 0 is none."""
    keys = min(window or seq_len, seq_len)
    return keys * seq_len - keys * (keys - 1) // 2


def _sequence_pairs(shape: Shape, seq_len: int) -> int:
    return sum(layers * _causal_pairs(window, seq_len) for window, layers in _layers_by_window(shape).items())


def mean_keys(shape: Shape, seq_len: int) -> float:
    """The keys that a query sees, averaged over positions and layers."""
    return _sequence_pairs(shape, seq_len) / seq_len / shape.layers


def training_flops(shape: Shape, positions: NDArray[np.int64]) -> int:
    """Of tokens that each have `positions` visible tokens before them."""
    pairs = sum(
        layers * int((np.minimum(positions + 1, window) if window else positions + 1).sum())
        for window, layers in _layers_by_window(shape).items()
    )
    return _flops(shape, _model_matrix_flops(shape), positions.size, pairs)


def layer_flops_per_token(shape: Shape, layer: int, seq_len: int) -> float:
    matrices = _matrix_flops(shape, ((1, spec) for spec in block_parameters(shape, shape.moe_of(layer) is not None)))
    return _flops(shape, matrices, seq_len, _causal_pairs(shape.window_of(layer), seq_len)) / seq_len


def flops_per_token(shape: Shape, seq_len: int) -> float:
    """With causal attention and each layer's window, and no document masks."""
    return _flops(shape, _model_matrix_flops(shape), seq_len, _sequence_pairs(shape, seq_len)) / seq_len
