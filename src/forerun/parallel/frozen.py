"""A rank's frozen weights: stored once, in the compute precision or quantized, and never saved in a checkpoint."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from forerun.arch import ParameterSpec
from forerun.arch.quantization import BLOCK_VALUES, packing_of
from forerun.arch.sharding import Box
from forerun.job.shape import Shape
from forerun.model.kernels.quantization import quantize
from forerun.model.lora import code_values_on
from forerun.model.tensor_files import Part, Parts
from forerun.parallel.shards import local_part

Load = Callable[[Parts], None]  # fills the tensors of the parts


def frozen_parameter(shape: Shape, weight: ParameterSpec, box: Box, compute_dtype: torch.dtype) -> nn.Parameter:
    size, dtype = box.size, compute_dtype if weight.sharded else torch.float32
    if packing := packing_of(shape, weight, box):
        size = (*size[:-1], packing.row_bytes // dtype.itemsize)
    return nn.Parameter(torch.empty(size, dtype=dtype), requires_grad=False)


class FrozenShard(NamedTuple):
    weight: ParameterSpec
    parameter: nn.Parameter
    box: Box

    @torch.no_grad()
    def load(self, shape: Shape, load: Load) -> None:
        own, name = local_part(self.parameter), self.weight.name
        if not (packing := packing_of(shape, self.weight, self.box)):
            load({name: Part(own, self.box)})
        elif self.box.values:
            first = -packing.skipped_columns
            end = min(first + packing.blocks * BLOCK_VALUES, self.weight.size[-1] - packing.first_column)
            whole_blocks = self.box.narrowed(-1, first, end)
            load({name: Part(values := torch.empty(whole_blocks.size, device=own.device), whole_blocks)})
            own.view(torch.uint8).copy_(quantize(values, packing, code_values_on(packing.kind, own.device)))


def require_input_gradient(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """A hook for the block after a frozen embedding, so that it shares the other blocks' compilation."""
    x: Tensor = arguments[0]
    if x.requires_grad:  # some of the embedding's rows are trained
        return arguments
    return x.detach().requires_grad_(torch.is_grad_enabled()), *arguments[1:]
