"""Frozen weights in int8 or FP8 with one scale per row, and the 8-bit matrix products that use them.

One copy serves both passes: the forward pass scales the product's columns, and the backward pass scales the gradient
before rounding it. The other operand has one scale per token. Two things deal with outliers:

- int8 has evenly spaced levels, so weights and inputs are rotated by a Hadamard matrix in blocks of 64 channels
  (arXiv 2404.00456). That spreads a large value over its block, and leaves the product unchanged.
- Massive activations enter a down projection at the columns that hold its largest weights (arXiv 2411.07191). Those
  columns stay in 16 bits, and the caller multiplies them together with the adapter.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.arch.quantization import BLOCK_VALUES, Packing
from forerun.model.kernels import hand_tuned
from forerun.model.kernels.matmul import times_transposed
from forerun.model.kernels.matmul_8bit import code_product, max_code

_MAX_WEIGHT_CODES = {torch.int8: 126.5, torch.float8_e4m3fn: 446}  # with room for rounding the scale down
_MIN_MAGNITUDE = 1e-30  # keeps the scale of a row of zeros finite
_ROWS_AT_ONCE = 1024


class Rounding(NamedTuple):
    """How a training step multiplies by the weights. The backward pass is always in 8 bits."""

    in_forward: bool
    emulated: bool


def _read_field(packed: Tensor, offset_bytes: int, count: int, dtype: torch.dtype) -> Tensor:
    field = packed.view(dtype).narrow(1, offset_bytes // dtype.itemsize, count)
    return field.clone(memory_format=torch.contiguous_format)


# An operator of its own, or each compiled kernel would gather the scales from the ends of the rows for every token.
_read_field_apart = torch.library.custom_op("forerun::read_field", _read_field, mutates_args=())
_read_field_apart.register_fake(lambda packed, _, count, dtype: packed.new_empty(len(packed), count, dtype=dtype))


class RowwiseWeight(NamedTuple):
    packing: Packing
    packed: Tensor
    rotation: Tensor | None

    @property
    def codes_oi(self) -> Tensor:
        return self.packed.view(code_dtype(self.packing))[:, : self.packing.code_bytes]

    @property
    def scales_o(self) -> Tensor:
        return self._field(self.packing.code_bytes, 1, torch.float32)[:, 0]

    @property
    def outliers_ok(self) -> Tensor:
        """The weights of the outlier columns."""
        return self._field(self.packing.outlier_values_offset, self.packing.outlier_columns, torch.float16)

    @property
    def outlier_selection_ki(self) -> Tensor:
        """A one-hot row for each outlier column. It is all false where another rank has the column."""
        packing = self.packing
        indices_k = self._field(packing.outlier_indices_offset, packing.outlier_columns, torch.int32, rows=1)[0]
        own_columns = torch.arange(packing.columns, device=indices_k.device) + packing.first_column
        return indices_k[:, None] == own_columns

    def _field(self, offset_bytes: int, count: int, dtype: torch.dtype, rows: int | None = None) -> Tensor:
        read = _read_field_apart if torch.compiler.is_compiling() else _read_field
        return read(self.packed[:rows], offset_bytes, count, dtype)

    def to_stored_basis(self, x_ni: Tensor) -> Tensor:
        """The inputs as the codes expect them: without outlier columns, in whole blocks, and rotated."""
        packing = self.packing
        x_ni = self._without_outliers(x_ni)
        if padding := packing.code_bytes - packing.columns:
            x_ni = F.pad(x_ni, (packing.skipped_columns, padding - packing.skipped_columns))
        return _rotated(x_ni, self.rotation)

    def from_stored_basis(self, x_ni: Tensor) -> Tensor:
        """The transpose of `to_stored_basis`."""
        own_ni = _rotated(x_ni, self.rotation).narrow(1, self.packing.skipped_columns, self.packing.columns)
        return self._without_outliers(own_ni)

    def _without_outliers(self, x_ni: Tensor) -> Tensor:
        if not self.packing.outlier_columns:
            return x_ni
        return x_ni * (~self.outlier_selection_ki.any(0)).to(x_ni.dtype)

    def in_stored_basis(self, dtype: torch.dtype) -> Tensor:
        return (self.codes_oi.float() * self.scales_o[:, None]).to(dtype)

    def dequantized(self) -> Tensor:
        """The plain FP32 matrix that this weight stands for."""
        weight_oi = self.from_stored_basis(self.in_stored_basis(torch.float32))
        if not self.packing.outlier_columns:
            return weight_oi
        return weight_oi + self.outliers_ok.float() @ self.outlier_selection_ki.float()


def code_dtype(packing: Packing) -> torch.dtype:
    return torch.int8 if packing.kind == "int8_rowwise" else torch.float8_e4m3fn


def rotation_of(packing: Packing, device: torch.device) -> Tensor | None:
    """An orthogonal Hadamard matrix, which is its own inverse. Its entries are exact in every precision."""
    if code_dtype(packing) != torch.int8:
        return None
    matrix = torch.ones(1, 1, device="cpu")
    while len(matrix) < BLOCK_VALUES:
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)
    return (matrix / BLOCK_VALUES**0.5).to(device)


def _rotated(x_ni: Tensor, rotation: Tensor | None) -> Tensor:
    if rotation is None:
        return x_ni
    return times_transposed(x_ni.reshape(-1, BLOCK_VALUES), rotation.to(x_ni.dtype)).view(x_ni.shape)


@torch.no_grad()
def quantize_rowwise(weight_oi: Tensor, packing: Packing, rows: slice = slice(None)) -> Tensor:
    """Pack a rank's columns of `rows` into bytes.

    `weight_oi` has all columns, and with outlier columns also all rows, so that every layout gets the same weights.
    """
    weight_oi = F.pad(weight_oi, (0, -weight_oi.shape[1] % BLOCK_VALUES))
    largest_i = torch.linalg.vector_norm(weight_oi, torch.inf, dim=0)
    outliers_k = largest_i.argsort(descending=True, stable=True)[: packing.outlier_columns]
    rotation = rotation_of(packing, weight_oi.device)
    return torch.cat([_packed(part, packing, outliers_k, rotation) for part in weight_oi[rows].split(_ROWS_AT_ONCE)])


def _packed(weight_oi: Tensor, packing: Packing, outliers_k: Tensor, rotation: Tensor | None) -> Tensor:
    dtype = code_dtype(packing)
    # In FP64, so that the order of the sums, which differs between devices, moves no value to another level.
    rotated_oi = _rotated(weight_oi.double().index_fill_(1, outliers_k, 0), rotation)
    largest_o1 = rotated_oi.abs().amax(1, keepdim=True).clamp_(min=_MIN_MAGNITUDE)
    scales_o1 = (largest_o1 / _MAX_WEIGHT_CODES[dtype]).bfloat16().float()  # exact in a step that computes in BF16
    own_oi = rotated_oi.narrow(1, packing.first_column - packing.skipped_columns, packing.code_bytes)
    fields = [_as_codes((own_oi / scales_o1).float(), dtype), scales_o1]
    if packing.outlier_columns:
        fields += [outliers_k.int().repeat(len(weight_oi), 1), weight_oi[:, outliers_k].half()]
    packed = torch.cat([field.contiguous().view(torch.uint8) for field in fields], 1)
    return F.pad(packed, (0, packing.row_bytes - packed.shape[1]))


def _as_codes(scaled: Tensor, dtype: torch.dtype) -> Tensor:
    return (scaled.round_() if dtype == torch.int8 else scaled).to(dtype)


def round_tokens(x_ni: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """8-bit codes, and an FP32 scale for each token. A token with a value that is not finite gets such a scale."""
    x_ni = _in_working_precision(x_ni)
    largest_n1 = x_ni.abs().amax(1, keepdim=True).clamp(min=_MIN_MAGNITUDE)
    factors_n1 = max_code(dtype, x_ni.device) / largest_n1
    return _as_codes(x_ni * factors_n1, dtype), 1 / factors_n1.float()


def _in_working_precision(x: Tensor) -> Tensor:
    """A compiled kernel widens for free. On a CPU that would be another pass over memory."""
    return x if hand_tuned(x) else x.float()


def _scaled(product_no: Tensor, scales_n1: Tensor, like: Tensor) -> Tensor:
    dtype = like.dtype if hand_tuned(like) else torch.float32
    return product_no.to(dtype).mul_(scales_n1.to(dtype))


def rowwise_products(x_ni: Tensor, weights: Sequence[RowwiseWeight], rounding: Rounding | None) -> list[Tensor]:
    """x @ weight.T for weights that share their input, without their outlier columns."""
    stored_ni = weights[0].to_stored_basis(x_ni)
    if rounding is None or not rounding.in_forward:
        return [times_transposed(stored_ni, weight.in_stored_basis(x_ni.dtype)) for weight in weights]
    codes_ni, scales_n1 = round_tokens(stored_ni, code_dtype(weights[0].packing))
    outputs = []
    for weight in weights:
        y_no = _scaled(code_product(codes_ni, weight.codes_oi.T, rounding.emulated), scales_n1, x_ni)
        outputs.append(y_no.mul_(weight.scales_o.to(y_no.dtype)).to(x_ni.dtype))
    return outputs


def rowwise_input_gradient(
    grads: Sequence[Tensor], weights: Sequence[RowwiseWeight], rounding: Rounding | None
) -> Tensor:
    """The sum of grad @ weight, without the outlier columns."""
    terms = [_gradient_term(grad_no, weight, rounding) for grad_no, weight in zip(grads, weights, strict=True)]
    total_ni = terms[0]
    for term_ni in terms[1:]:
        total_ni += term_ni
    return weights[0].from_stored_basis(total_ni.to(grads[0].dtype))


def _gradient_term(grad_no: Tensor, weight: RowwiseWeight, rounding: Rounding | None) -> Tensor:
    if rounding is None:
        return times_transposed(grad_no, weight.in_stored_basis(grad_no.dtype).T)
    working_no = _in_working_precision(grad_no)
    scaled_no = working_no * weight.scales_o.to(working_no.dtype)
    codes_no, scales_n1 = round_tokens(scaled_no, code_dtype(weight.packing))
    return _scaled(code_product(codes_no, weight.codes_oi, rounding.emulated), scales_n1, grad_no)
