"""Projections through frozen weights and their adapters.

A frozen weight has no gradient, so only the adapter's narrow product is saved for the backward pass. A quantized weight
is restored again there.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from forerun.arch.quantization import Packing
from forerun.model.kernels import hand_tuned
from forerun.model.kernels.gpu_matmul import sum_of_products
from forerun.model.kernels.matmul import add_product_, times_transposed, weight_gradient
from forerun.model.kernels.quantization import dequantize

# From rows and a weight to rows @ weight.T.
Product = Callable[[Tensor, Tensor], Tensor]


class Projection(NamedTuple):
    """x @ (weight + b @ a).T, where `b` includes the adapter's scale. A layer that is no target has neither."""

    packing: Packing | None
    values: Tensor | None  # of the quantized codes
    weight: Tensor
    a: Tensor | None
    b: Tensor | None

    def restored(self, operand: Tensor) -> Tensor:
        if self.packing is None or self.values is None:
            return self.weight
        return dequantize(self.weight, self.packing, self.values, operand)


def project_plainly(x: Tensor, one: Projection, product: Product = F.linear) -> Tensor:
    y: Tensor = _Quantized.apply(x, product, *one[:3]) if one.packing else product(x, one.weight)
    return y if one.a is None or one.b is None else y + product(product(x, one.a), one.b)


def project_adapted(x: Tensor, projections: Sequence[Projection]) -> tuple[Tensor, ...]:
    if not (hand_tuned(x) or torch.is_grad_enabled()):
        return tuple(project_plainly(x, one) for one in projections)
    outputs = _AdaptedProjections.apply(x.flatten(0, -2), *(item for one in projections for item in one))
    return tuple(y.view(*x.shape[:-1], y.shape[1]) for y in outputs)


def adapted_feed_forward(x: Tensor, gate: Projection, up: Projection, down: Projection) -> Tensor:
    """SwiGLU on a CPU."""
    y_nd: Tensor = _AdaptedFeedForward.apply(x.flatten(0, -2), *gate, *up, *down)
    return y_nd.view_as(x)


class _Quantized(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, product: Product, packing: Packing, values: Tensor, packed: Tensor) -> Tensor:
        ctx.save_for_backward(values, packed)
        ctx.product, ctx.packing = product, packing
        return product(x, dequantize(packed, packing, values, x))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, packed = ctx.saved_tensors
        return ctx.product(grad, dequantize(packed, ctx.packing, values, grad).mT), None, None, None, None


_FIELDS = len(Projection._fields)


def _grouped(items: Sequence[Any]) -> list[Projection]:
    return [Projection(*items[first : first + _FIELDS]) for first in range(0, len(items), _FIELDS)]


def _save(ctx: Any, projections: list[Projection], *tensors: Tensor | None) -> None:
    ctx.packings = [one.packing for one in projections]
    ctx.save_for_backward(*(item for one in projections for item in (None, *one[1:])), *tensors)


def _saved(ctx: Any) -> tuple[list[Projection], tuple[Any, ...]]:
    saved, count = ctx.saved_tensors, _FIELDS * len(ctx.packings)
    pairs = zip(_grouped(saved[:count]), ctx.packings, strict=True)
    return [one._replace(packing=packing) for one, packing in pairs], saved[count:]


def _summed(x_ni: Tensor, weight_oi: Tensor, narrow_nr: Tensor, b_or: Tensor) -> Tensor:
    """x @ weight.T + narrow @ b.T."""
    if hand_tuned(x_ni):
        return times_transposed(x_ni, weight_oi).addmm_(narrow_nr, b_or.T)
    # The narrow product comes first, since only the wide one has the arithmetic to hide reading the sum.
    total: Tensor = sum_of_products([narrow_nr, x_ni], [b_or.T, weight_oi.T])
    return total


def _forward(x_ni: Tensor, projections: list[Projection]) -> tuple[list[Tensor], Tensor | None]:
    """Also returns x @ a.T, for all the adapters side by side."""
    all_a = [one.a for one in projections if one.a is not None]
    narrow_nr = times_transposed(x_ni, torch.cat(all_a)) if all_a else None
    narrow = [] if narrow_nr is None else list(narrow_nr.chunk(len(all_a), 1))
    outputs = [
        times_transposed(x_ni, one.restored(x_ni))
        if one.b is None
        else _summed(x_ni, one.restored(x_ni), narrow.pop(0), one.b)
        for one in projections
    ]
    return outputs, narrow_nr


def _backward(
    x_ni: Tensor, narrow_nr: Tensor | None, projections: list[Projection], grads: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor | None]]:
    """The gradient of x, and those of the projections' fields."""
    by_field: list[Tensor | None] = [None] * (_FIELDS * len(projections))
    adapted = [(at, one.a, one.b) for at, one in enumerate(projections) if one.a is not None and one.b is not None]
    narrow_terms: list[tuple[Tensor, Tensor]] = []
    if narrow_nr is not None:
        grad_narrow = torch.cat([grads[at] @ b for at, _, b in adapted], 1)
        narrow_terms.append((grad_narrow, torch.cat([a for _, a, _ in adapted])))
        grads_a, narrow = weight_gradient(grad_narrow, x_ni).chunk(len(adapted)), narrow_nr.chunk(len(adapted), 1)
        for (at, _, _), grad_a, own in zip(adapted, grads_a, narrow, strict=True):
            by_field[(at + 1) * _FIELDS - 2 : (at + 1) * _FIELDS] = grad_a, weight_gradient(own, grads[at]).T
    if not hand_tuned(x_ni):
        terms = narrow_terms + [(grad, one.restored(grad)) for grad, one in zip(grads, projections, strict=True)]
        return sum_of_products([left for left, _ in terms], [right for _, right in terms]), by_field
    grad_x = times_transposed(grads[0], projections[0].restored(x_ni).T)
    for grad, one in zip(grads[1:], projections[1:], strict=True):
        add_product_(grad_x, grad, one.restored(x_ni).T)
    for left, right in narrow_terms:
        grad_x.addmm_(left, right)
    return grad_x, by_field


class _AdaptedProjections(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_ni: Tensor, *fields: Any) -> tuple[Tensor, ...]:
        outputs, narrow_nr = _forward(x_ni, projections := _grouped(fields))
        _save(ctx, projections, x_ni, narrow_nr)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        projections, (x_ni, narrow_nr) = _saved(ctx)
        grad_x, by_field = _backward(x_ni, narrow_nr, projections, grads)
        return grad_x, *by_field


class _AdaptedFeedForward(torch.autograd.Function):
    """Saves two of the four wide tensors that autograd would."""

    @staticmethod
    def forward(ctx: Any, x_nd: Tensor, *fields: Any) -> Tensor:
        projections = _grouped(fields)
        (gated, upped), narrow_in = _forward(x_nd, projections[:2])
        (y_nd,), narrow_out = _forward(F.silu(gated).mul_(upped), projections[2:])
        _save(ctx, projections, x_nd, gated, upped, narrow_in, narrow_out)
        return y_nd

    @staticmethod
    def backward(ctx: Any, grad_nd: Tensor) -> tuple[Tensor | None, ...]:
        projections, (x_nd, gated, upped, narrow_in, narrow_out) = _saved(ctx)
        activated = F.silu(gated)
        grad_inner, of_down = _backward(activated * upped, narrow_out, projections[2:], [grad_nd])
        grad_upped = activated.mul_(grad_inner)
        grad_gated = torch.ops.aten.silu_backward(grad_inner.mul_(upped), gated)
        grad_x, of_gate_and_up = _backward(x_nd, narrow_in, projections[:2], [grad_gated, grad_upped])
        return grad_x, *of_gate_and_up, *of_down
