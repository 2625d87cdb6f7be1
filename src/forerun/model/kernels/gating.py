"""The gated activations of dense layers and experts: a function of the gate, times a function of `up`."""

import math
from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.arch.feed_forward import CLAMPED_SILU_LIMIT, CLAMPED_SILU_SLOPE
from forerun.job.block_options import Activation


class Gating(ABC):
    @abstractmethod
    def of_gate(self, gate: Tensor) -> Tensor:
        """A new tensor."""

    @abstractmethod
    def gate_gradient(self, grad: Tensor, gate: Tensor) -> Tensor:
        """From the gradient of `of_gate`."""

    def of_up(self, up: Tensor) -> Tensor:
        return up

    def up_gradient(self, grad: Tensor, up: Tensor) -> Tensor:
        """From the gradient of `of_up`."""
        return grad

    def gated(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.of_gate(gate) * self.of_up(up)

    def gated_with_derivatives_(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The product, and its derivatives by `gate` and by `up`, which leave two products for backward.

        It may overwrite its arguments.
        """
        of_gate = self.of_gate(gate)
        of_up = self.of_up(up)
        return of_gate * of_up, self.gate_gradient(of_up, gate), self.up_gradient(of_gate, up)


def swiglu_with_derivatives_(gate: Tensor, up: Tensor, out: Tensor | None = None) -> Tensor:
    """silu(gate) * up. Overwrites `gate` with the derivative by `up`, and `up` with the derivative by `gate`.

    One exponential serves all three.
    """
    sigmoid = gate.sigmoid()
    out = torch.mul(gate.mul_(sigmoid), up, out=out)
    torch.lerp(out, up, sigmoid, out=up)
    return out


class SwiGLU(Gating):
    def of_gate(self, gate: Tensor) -> Tensor:
        return F.silu(gate)

    def gate_gradient(self, grad: Tensor, gate: Tensor) -> Tensor:
        gradient: Tensor = torch.ops.aten.silu_backward(grad, gate)
        return gradient

    def gated_with_derivatives_(self, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return swiglu_with_derivatives_(gate, up), up, gate


def gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


class GeGLU(Gating):
    def of_gate(self, gate: Tensor) -> Tensor:
        return gelu_tanh(gate)

    def gate_gradient(self, grad: Tensor, gate: Tensor) -> Tensor:
        gradient: Tensor = torch.ops.aten.gelu_backward(grad, gate, approximate="tanh")
        return gradient


class ClampedSwiGLU(Gating):
    """gpt-oss's: the gate is clamped from above, and `up` from both sides before 1 is added."""

    def of_gate(self, gate: Tensor) -> Tensor:
        clamped = gate.clamp(max=CLAMPED_SILU_LIMIT)
        return clamped * (CLAMPED_SILU_SLOPE * clamped).sigmoid()

    def gate_gradient(self, grad: Tensor, gate: Tensor) -> Tensor:
        unclamped = torch.ops.aten.silu_backward(grad, CLAMPED_SILU_SLOPE * gate)
        return _zero_outside(unclamped, gate, -math.inf, CLAMPED_SILU_LIMIT)

    def of_up(self, up: Tensor) -> Tensor:
        return up.clamp(-CLAMPED_SILU_LIMIT, CLAMPED_SILU_LIMIT) + 1

    def up_gradient(self, grad: Tensor, up: Tensor) -> Tensor:
        return _zero_outside(grad, up, -CLAMPED_SILU_LIMIT, CLAMPED_SILU_LIMIT)


def _zero_outside(grad: Tensor, x: Tensor, low: float, high: float) -> Tensor:
    """The backward pass of a clamp, in one pass over memory."""
    gradient: Tensor = torch.ops.aten.hardtanh_backward(grad, x, low, high)
    return gradient


GATINGS: dict[Activation, Gating] = {"silu": SwiGLU(), "gelu_tanh": GeGLU(), "clamped_silu": ClampedSwiGLU()}
