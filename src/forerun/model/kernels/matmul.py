"""Matrix multiplication by the faster of the two libraries inside PyTorch.

FP32 goes to MKL by default, which leaves AVX-512 unused on AMD processors; oneDNN is twice as fast there. The choice
follows from the processor and never from a timing, so that one machine always computes the same bits.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.model.kernels import hand_tuned

# Below this many multiply-adds, calling oneDNN costs more than it saves.
_ONEDNN_MIN_WORK = 1 << 22
# SSE4a is AMD's alone.
ONEDNN_IS_FASTER = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and bool(torch.cpu.get_capabilities().get("sse4a"))
)


def _suits_onednn(x: Tensor, columns: int) -> bool:
    work = x.numel() * columns
    return ONEDNN_IS_FASTER and hand_tuned(x) and work >= _ONEDNN_MIN_WORK and x.numel() >= 16 * x.shape[-1]


def times_transposed(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T, outside autograd."""
    if _suits_onednn(x, weight.shape[0]):
        product: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
        return product
    return F.linear(x, weight)


def weight_gradient(grad_nm: Tensor, x_nk: Tensor) -> Tensor:
    """grad.T @ x, outside autograd."""
    (rows, outputs), inputs = grad_nm.shape, x_nk.shape[1]
    if not _suits_onednn(x_nk, outputs):
        return grad_nm.T @ x_nk
    # PyTorch reaches oneDNN's kernel for a transposed left side only as the gradient of a 1 x 1 convolution.
    grad_image, x_image = (t.contiguous().view(1, rows, 1, -1).permute(0, 3, 1, 2) for t in (grad_nm, x_nk))
    kernel = x_nk.new_empty(outputs, inputs, 1, 1)
    gradient: Tensor = torch.ops.aten.convolution_backward(
        grad_image, x_image, kernel, None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1, [False, True, False]
    )[1]
    return gradient.view(outputs, inputs)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return times_transposed(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        return times_transposed(grad, weight.T), weight_gradient(grad.flatten(0, -2), x.flatten(0, -2))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """In the precision of x, whatever that of the master weights."""
    if not (torch.is_grad_enabled() and _suits_onednn(x, weight.shape[0])):
        return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
    product: Tensor = _Linear.apply(x, weight.to(x.dtype))
    return product if bias is None else product + bias
