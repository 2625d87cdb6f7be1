"""RMSNorm, rotary positions and SwiGLU: the memory-bound operations."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.model.kernels import hand_tuned


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if hand_tuned(x) and torch.is_grad_enabled():
        normed: Tensor = _RMSNorm.apply(x, weight, eps)
        return normed
    return F.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Channel i is paired with channel i + half, as in transformers. `cos` spans both halves and `sin` one."""
    if hand_tuned(x) and torch.is_grad_enabled():
        rotated: Tensor = _Rotate.apply(x, cos, sin)
        return rotated
    first, second = x.float().chunk(2, dim=-1)
    return (x * cos + torch.cat((-second * sin, first * sin), dim=-1)).to(x.dtype)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    if hand_tuned(gate):
        gated: Tensor = _SwiGLU.apply(gate, up)
        return gated
    return F.silu(gate) * up


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return torch.mul(x, scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        # LayerNorm's fused kernel, given a mean of zero, is off by one term: the mean of grad x weight.
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, True, False]
        )
        return grad_x.add_((grad @ weight).unsqueeze(-1).mul_(scale), alpha=1 / x.shape[-1]), grad_weight, None


def _turn(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    half = sin.shape[-1]
    turned = x * cos
    turned[..., :half].addcmul_(x[..., half:], sin, value=-direction)
    turned[..., half:].addcmul_(x[..., :half], sin, value=direction)
    return turned


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turn(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turn(grad, cos, sin, -1), None, None


def swiglu_gradients(grad: Tensor, gate: Tensor, up: Tensor, activated: Tensor) -> tuple[Tensor, Tensor]:
    """Of gate and up. `activated` is silu(gate), and is overwritten."""
    grad_gate = grad * up
    torch.ops.aten.silu_backward.grad_input(grad_gate, gate, grad_input=grad_gate)
    return grad_gate, activated.mul_(grad)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return swiglu_gradients(grad, gate, up, F.silu(gate))
