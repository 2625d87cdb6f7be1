"""The gated delta rule: a recurrence on one matrix for each head, which maps keys to values.

    state = decay * state
    state += beta * outer(key, value - key @ state)
    output = query @ state / sqrt(key_dim)

Queries and keys are first scaled to unit length. A log decay of minus infinity clears the state for a new document.
The loops are inside custom operators, so that compiling takes the same time for any length.
"""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from forerun.core.extras import has_version
from forerun.model.kernels.chunked_delta_rule import L2_NORM_EPS, Inputs, run_backward, run_forward, token_spans

# flash-linear-attention. Some older releases take no grouped heads, or compute wrong gradients on Hopper GPUs.
_HAS_FLA = has_version("fla-core", (0, 6, 2))
# It subtracts running sums of log decays, so they must be finite. This one leaves 4e-18 of the
# state, which rounds away. Its own way to separate documents makes the host wait for their lengths.
_FLA_RESET_LOG_DECAY = -40.0


def delta_rule(inputs: Inputs) -> Tensor:
    """From an empty state."""
    uses_fla = _suits_fla(inputs.v_bthv)
    if not (torch.is_grad_enabled() or torch.compiler.is_compiling() or uses_fla):
        return run_forward(inputs, empty_state(inputs))
    out_bthv: Tensor = _forward(*inputs, uses_fla)[0]
    return out_bthv


def empty_state(inputs: Inputs) -> Tensor:
    rows, _, heads, value_dim = inputs.v_bthv.shape
    return inputs.v_bthv.new_zeros(rows, heads, inputs.k_bthk.shape[3], value_dim, dtype=torch.float32)


def continue_delta_rule(state_bhkv: Tensor, *tensors: Tensor) -> Tensor:
    """Advance the state in place by the tensors of `Inputs`, without gradients."""
    inputs = Inputs(*tensors)
    if inputs.v_bthv.shape[1] > 1:
        return run_forward(inputs, state_bhkv)
    q, k, v, log_decay, beta = (x[:, 0, :, None].float() for x in inputs)
    copies = v.shape[1] // k.shape[1]
    q, k = (_unit_vectors(x).repeat_interleave(copies, dim=1) for x in (q, k))
    state_bhkv *= log_decay.exp()[..., None]
    state_bhkv.addcmul_(k.mT, beta[..., None] * (v - k @ state_bhkv))
    out_bh1v: Tensor = q @ state_bhkv * q.shape[-1] ** -0.5
    return out_bh1v.transpose(1, 2).to(inputs.v_bthv.dtype)


def _unit_vectors(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + L2_NORM_EPS).rsqrt()


def _suits_fla(v_bthv: Tensor) -> bool:
    """Its kernels round their states to the inputs' type, for which FP16 has too small a range."""
    return _HAS_FLA and v_bthv.is_cuda and v_bthv.dtype == torch.bfloat16


def _run_fla(inputs: Inputs) -> Tensor:
    out_bthv: Tensor = import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule(
        q=inputs.q_bthk,
        k=inputs.k_bthk,
        v=inputs.v_bthv,
        g=inputs.log_decay_bth.clamp(min=_FLA_RESET_LOG_DECAY),
        beta=inputs.beta_bth,
        use_qk_l2norm_in_kernel=True,
    )[0]
    return out_bthv


def _fla_gradients(inputs: Inputs, grad_bthv: Tensor) -> list[Tensor]:
    """Its public function is the only one with a stable signature, so the forward pass is run again."""
    # Inside a custom operator, the dispatcher skips autograd.
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False), torch.enable_grad():
        leaves = Inputs(*(x.detach().requires_grad_() for x in inputs))
        return [grad.contiguous() for grad in torch.autograd.grad(_run_fla(leaves), leaves, grad_bthv)]


def _empty_span_states(k: Tensor, v: Tensor, uses_fla: bool) -> Tensor:
    spans = 0 if uses_fla else len(token_spans(v))
    return v.new_empty(spans, len(v), v.shape[2], k.shape[3], v.shape[3], dtype=torch.float32)


# `uses_fla` is an argument, so that a graph cached before the library was installed is not reused.
@torch.library.custom_op("forerun::delta_rule", mutates_args=())
def _forward(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, uses_fla: bool) -> tuple[Tensor, Tensor]:
    inputs = Inputs(q, k, v, log_decay, beta)
    span_states = _empty_span_states(k, v, uses_fla)
    if uses_fla:
        return _run_fla(inputs).contiguous(), span_states
    return run_forward(inputs, empty_state(inputs), span_states), span_states


@torch.library.custom_op("forerun::delta_rule_backward", mutates_args=())
def _backward(grad: Tensor, span_states: Tensor, tensors: list[Tensor], uses_fla: bool) -> list[Tensor]:
    inputs = Inputs(*tensors)
    return _fla_gradients(inputs, grad) if uses_fla else list(run_backward(inputs, span_states, grad))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], *inputs[:-1])
    ctx.uses_fla = inputs[-1]


def _gradients(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    span_states, *inputs = ctx.saved_tensors
    return *_backward(grad, span_states, inputs, ctx.uses_fla), None


_forward.register_fake(
    lambda q, k, v, log_decay, beta, uses_fla: (v.new_empty(v.shape), _empty_span_states(k, v, uses_fla))
)
_backward.register_fake(lambda grad, span_states, tensors, uses_fla: [x.new_empty(x.shape) for x in tensors])
_forward.register_autograd(_gradients, setup_context=_save)
