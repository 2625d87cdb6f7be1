"""Matrix products that sum or widen inside cuBLAS, which saves a GPU its separate passes over memory.

The compiler would split such a product into a plain one and a pointwise kernel, so each is a custom operator.
"""

from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("forerun::sum_of_products", mutates_args=())
def sum_of_products(lefts: list[Tensor], rights: list[Tensor]) -> Tensor:
    total = torch.mm(lefts[0], rights[0])
    for left, right in zip(lefts[1:], rights[1:], strict=True):
        total.addmm_(left, right)
    return total


@torch.library.custom_op("forerun::product_in_fp32", mutates_args=())
def product_in_fp32(left: Tensor, right: Tensor) -> Tensor:
    """Multiply two 16-bit matrices without rounding the result."""
    return torch.mm(left, right, out_dtype=torch.float32) if left.is_cuda else left.float() @ right.float()


sum_of_products.register_fake(lambda lefts, rights: lefts[0].new_empty(lefts[0].shape[0], rights[0].shape[1]))
product_in_fp32.register_fake(lambda left, right: left.new_empty(left.shape[0], right.shape[1], dtype=torch.float32))


def _as_two_bf16_terms(x: Tensor, dim: int) -> Tensor:
    """An FP32 matrix as its leading bits and the rest, side by side along `dim`. Their sum keeps 16 of its 24 bits."""
    # By a mask, since the compiler would drop a cast to BF16 and back.
    leading = (x.view(torch.int32) & -(2**16)).view(torch.float32)
    return torch.cat((leading, x - leading), dim).bfloat16()


class _PreciseLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_ni: Tensor, weight_oi: Tensor) -> Tensor:
        ctx.save_for_backward(x_ni, weight_oi)
        terms: Tensor = product_in_fp32(x_ni, _as_two_bf16_terms(weight_oi, 0).T)
        return torch.add(*terms.chunk(2, 1))

    @staticmethod
    def backward(ctx: Any, grad_no: Tensor) -> tuple[Tensor, Tensor]:
        x_ni, weight_oi = ctx.saved_tensors
        terms = product_in_fp32(_as_two_bf16_terms(grad_no.contiguous(), 1).T, x_ni)
        return grad_no.bfloat16() @ weight_oi.bfloat16(), torch.add(*terms.chunk(2, 0))


def precise_linear(x: Tensor, weight_oi: Tensor) -> Tensor:
    """BF16 inputs times a narrow FP32 weight, to about 1e-5, on tensor cores and with no FP32 copy of the inputs."""
    y_no: Tensor = _PreciseLinear.apply(x.flatten(0, -2), weight_oi)
    return y_no.view(*x.shape[:-1], len(weight_oi))
