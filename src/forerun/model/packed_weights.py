"""Lay out a model's matrices for a CPU's libraries once, which they would otherwise do in every product.

Decoding is bound by reading the weights, so a matrix that FP16 holds, as it does most published ones, is kept in 16
bits. FBGEMM widens it as it reads, and sums in FP32. BF16 arithmetic would change greedy replies, and would make a
reply depend on the batch.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from forerun.arch.parameters import parameter_specs
from forerun.model.decoder import Decoder
from forerun.model.layers import Linear

# About FP32's own rounding. FP16 rounds only those BF16 values that are below 2^-17, and then by 2^-25 at most.
_MAX_FP16_ERROR = 1e-7
_TYPICAL_ROWS = 64  # oneDNN chooses its layout for so many, and takes any number
_PROBED_ROWS = 8


class PackedLinear(nn.Module):
    """For generation only: it has no parameters and no gradient."""

    def __init__(self, product: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = product  # type: ignore[method-assign,assignment]


@torch.no_grad()
def pack_weights(decoder: Decoder) -> None:
    """The decoder must compute in FP32. Routed experts stay as they are."""
    for spec in parameter_specs(decoder.shape):
        name = spec.name.removesuffix(".weight")
        layer = decoder.get_submodule(name) if spec.role == "matrix" else None
        if isinstance(layer, Linear) and (product := _packed_product(layer.weight, layer.bias)):
            decoder.set_submodule(name, PackedLinear(product))
    decoder.packed_head = _packed_product(decoder.head_weight, None)


def _packed_product(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor] | None:
    bias = None if bias is None else bias.detach().float()
    has_fbgemm = torch.backends.quantized.engine in ("x86", "fbgemm")
    if has_fbgemm and _fits_fp16(weight[:_PROBED_ROWS]) and _fits_fp16(weight):
        packed = torch.ops.quantized.linear_prepack_fp16(weight.float(), bias)
        return partial(_fbgemm_product, packed)
    if has_fbgemm and torch.backends.mkldnn.is_available() and weight.dtype == torch.float32:  # both are fast on x86
        return partial(_onednn_product, torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS), bias)
    return None


def _fits_fp16(weight: Tensor) -> bool:
    error = torch.linalg.vector_norm(weight.half().float().sub_(weight))
    return bool(error <= _MAX_FP16_ERROR * torch.linalg.vector_norm(weight, dtype=torch.float32))


def _fbgemm_product(packed: torch.ScriptObject, x: Tensor) -> Tensor:
    product: Tensor = torch.ops.quantized.linear_dynamic_fp16.default(x, packed)
    return product


def _onednn_product(packed: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")
    return product
