"""How frozen weights are stored under `lora.quantize`.

Each row is cut into blocks of 64 values with one FP16 scale each. No block depends on another, so every layout computes
with the same weights. A packed row holds its codes, then its scales.
"""

from typing import NamedTuple

from forerun.arch.parameters import HIDDEN_MATRICES, ParameterSpec
from forerun.arch.sharding import Box
from forerun.job.lora_spec import Quantization
from forerun.job.shape import Shape

BLOCK_VALUES, SCALE_BYTES = 64, 2
_CODE_BITS = {"nf4": 4, "int8": 8}
_ROW_ALIGNMENT_BYTES = 4


class Packing(NamedTuple):
    """A rank's columns of a matrix. Tensor parallelism may cut a block, which both ranks then store."""

    kind: Quantization
    first_column: int
    columns: int

    @property
    def skipped_columns(self) -> int:
        """Those of the first block that belong to another rank."""
        return self.first_column % BLOCK_VALUES

    @property
    def blocks(self) -> int:
        return -(-(self.skipped_columns + self.columns) // BLOCK_VALUES)

    @property
    def code_bytes(self) -> int:
        return self.blocks * BLOCK_VALUES * _CODE_BITS[self.kind] // 8

    @property
    def row_bytes(self) -> int:
        return -(-(self.code_bytes + self.blocks * SCALE_BYTES) // _ROW_ALIGNMENT_BYTES) * _ROW_ALIGNMENT_BYTES


def packing_of(shape: Shape, weight: ParameterSpec, box: Box) -> Packing | None:
    """None for what is never quantized: the embedding, the head, routers, norms and biases."""
    if not (shape.lora and shape.lora.quantize and weight.is_matrix and weight.role in HIDDEN_MATRICES):
        return None
    # Shared keys and values are few weights, and lose the most in 4 bits.
    is_shared = shape.kv_heads < shape.heads and weight.name.endswith(("k_proj.weight", "v_proj.weight"))
    return Packing("int8" if is_shared else shape.lora.quantize, box.start[-1], box.size[-1])


def frozen_bytes(shape: Shape, weight: ParameterSpec, box: Box, value_bytes: int) -> int:
    if packing := packing_of(shape, weight, box):
        return box.values // packing.columns * packing.row_bytes
    return box.values * (value_bytes if weight.sharded else 4)
