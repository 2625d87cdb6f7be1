"""The gated delta rule: a recurrence on one matrix for each head, which maps keys to values.

    state = decay * state
    state += beta * outer(key, value - key @ state)
    output = query @ state / sqrt(key_dim)

Queries and keys are first scaled to unit length. A log decay of minus infinity clears the state for a new document.
The loops are inside custom operators, so that compiling takes the same time for any length.
"""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from forerun.model.kernels.chunked_delta_rule import L2_NORM_EPS, Inputs, run_backward, run_forward, token_spans

# flash-linear-attention subtracts running sums of log decays, so they must be finite. This one leaves 4e-18 of the
# state, which rounds away. Its own way to separate documents makes the host wait for their lengths.
_FLA_RESET_LOG_DECAY = -40.0


def delta_rule(inputs: Inputs) -> Tensor:
    """From an empty state."""
    if not (torch.is_grad_enabled() or torch.compiler.is_compiling() or _suits_fla(inputs.v_bthv)):
        return run_forward(inputs, empty_state(inputs))
    out_bthv: Tensor = _forward(*inputs)[0]
    return out_bthv


def empty_state(inputs: Inputs) -> Tensor:
    rows, _, heads, value_dim = inputs.v_bthv.shape
    return inputs.v_bthv.new_zeros(rows, heads, inputs.k_bthk.shape[3], value_dim, dtype=torch.float32)


def continue_delta_rule(inputs: Inputs, state_bhkv: Tensor) -> Tensor:
    """Advance the state in place, without gradients."""
    if inputs.v_bthv.shape[1] > 1:
        return run_forward(inputs, state_bhkv)
    q, k, v, log_decay, beta = (x[:, 0, :, None].float() for x in inputs)
    copies = v.shape[1] // k.shape[1]
    q, k = (_unit_vectors(x).repeat_interleave(copies, dim=1) for x in (q, k))
    state_bhkv *= log_decay.exp()[..., None]
    state_bhkv.addcmul_(k.mT, beta[..., None] * (v - k @ state_bhkv))
    out_bh1v = q @ state_bhkv * q.shape[-1] ** -0.5
    return out_bh1v.transpose(1, 2).to(inputs.v_bthv.dtype)


def _unit_vectors(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + L2_NORM_EPS).rsqrt()


@cache
def _fla_kernel() -> Callable[..., tuple[Tensor, Any]] | None:
    return import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule if find_spec("fla") else None


def _suits_fla(v_bthv: Tensor) -> bool:
    """Its kernels round their states to the inputs' type, for which FP16 has too small a range."""
    return v_bthv.is_cuda and v_bthv.dtype == torch.bfloat16 and _fla_kernel() is not None


def _run_fla(inputs: Inputs) -> Tensor:
    kernel = _fla_kernel()
    assert kernel is not None
    out_bthv, _ = kernel(
        q=inputs.q_bthk,
        k=inputs.k_bthk,
        v=inputs.v_bthv,
        g=inputs.log_decay_bth.clamp(min=_FLA_RESET_LOG_DECAY),
        beta=inputs.beta_bth,
        use_qk_l2norm_in_kernel=True,
    )
    return out_bthv


def _fla_gradients(inputs: Inputs, grad_bthv: Tensor) -> list[Tensor]:
    """Its public function is the only one with a stable signature, so the forward pass is run again."""
    # Inside a custom operator, the dispatcher skips autograd.
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False), torch.enable_grad():
        leaves = Inputs(*(x.detach().requires_grad_() for x in inputs))
        return [grad.contiguous() for grad in torch.autograd.grad(_run_fla(leaves), leaves, grad_bthv)]


def _empty_span_states(k: Tensor, v: Tensor) -> Tensor:
    spans = 0 if _suits_fla(v) else len(token_spans(v))
    return v.new_empty(spans, len(v), v.shape[2], k.shape[3], v.shape[3], dtype=torch.float32)


@torch.library.custom_op("forerun::delta_rule", mutates_args=())
def _forward(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
    inputs = Inputs(q, k, v, log_decay, beta)
    span_states = _empty_span_states(k, v)
    if _suits_fla(v):
        return _run_fla(inputs).contiguous(), span_states
    return run_forward(inputs, empty_state(inputs), span_states), span_states


@torch.library.custom_op("forerun::delta_rule_backward", mutates_args=())
def _backward(grad: Tensor, span_states: Tensor, tensors: list[Tensor]) -> list[Tensor]:
    inputs = Inputs(*tensors)
    if _suits_fla(inputs.v_bthv):
        return _fla_gradients(inputs, grad)
    return list(run_backward(inputs, span_states, grad))


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], *inputs)


def _gradients(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor, ...]:
    span_states, *inputs = ctx.saved_tensors
    return tuple(_backward(grad, span_states, inputs))


_forward.register_fake(lambda q, k, v, log_decay, beta: (v.new_empty(v.shape), _empty_span_states(k, v)))
_backward.register_fake(lambda grad, span_states, tensors: [x.new_empty(x.shape) for x in tensors])
_forward.register_autograd(_gradients, setup_context=_save)
