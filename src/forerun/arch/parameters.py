"""A model's parameters, under the names that the built model gives them.

Initialization, sharding, optimizers, checkpoints and the planner all read these specs.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from forerun.job.shape import Latent, Shape, departures_of

Role = Literal[
    "embedding", "head", "matrix", "experts", "router", "norm", "bias", "adapter", "expert_adapter", "token_rows"
]
LOW_RANK_ADAPTERS: tuple[Role, ...] = ("adapter", "expert_adapter")
ADAPTERS: tuple[Role, ...] = (*LOW_RANK_ADAPTERS, "token_rows")  # all that LoRA adds to a model
HIDDEN_MATRICES: tuple[Role, ...] = ("matrix", "experts")
# Tensor parallelism splits a block's first projections by output, and its last by input.
OUTPUTS, INPUTS = -2, -1


@dataclass(frozen=True)
class ParameterSpec:
    """`tp_dim` and `sharded` have no default, so that no new parameter is split, or left whole, by accident."""

    name: str
    size: tuple[int, ...]
    role: Role
    tp_dim: int | None  # the dimension that tensor parallelism splits, counted from the end
    sharded: bool  # by FSDP. Norms and routers are not: they are small, and must stay in FP32
    trainable: bool = True

    @property
    def count(self) -> int:
        return math.prod(self.size)

    @property
    def is_matrix(self) -> bool:
        """Whether tokens are multiplied by it. An expert's bias has its role too, and one dimension fewer."""
        return self.role in ("matrix", "router", "head") or (self.role == "experts" and len(self.size) == 3)

    @property
    def writes_residual(self) -> bool:
        return self.is_matrix and self.tp_dim == INPUTS


def _linear(name: str, size: tuple[int, ...], tp_dim: int | None, role: Role = "matrix") -> ParameterSpec:
    return ParameterSpec(f"{name}.weight", size, role, tp_dim, sharded=True)


def _replicated(name: str, size: tuple[int, ...], role: Role) -> ParameterSpec:
    return ParameterSpec(name, size, role, tp_dim=None, sharded=False)


def _norm(name: str, width: int) -> ParameterSpec:
    return _replicated(f"{name}.weight", (width,), "norm")


@lru_cache(maxsize=64)
def parameter_specs(shape: Shape) -> tuple[ParameterSpec, ...]:
    embedding, *last = outer_parameters(shape)
    layers = (
        replace(spec, name=f"layers.{layer}.{spec.name}")
        for layer in range(shape.layers)
        for spec in block_parameters(shape, shape.moe_of(layer) is not None)
    )
    return embedding, *layers, *last


def outer_parameters(shape: Shape) -> list[ParameterSpec]:
    """Those outside the blocks. A tied embedding is listed once, with the role of the head."""
    table, positions = (shape.vocab, shape.hidden), departures_of(shape).learned_positions
    specs = [
        _linear("embed_tokens", table, OUTPUTS, "head" if shape.tied else "embedding"),
        _norm("norm", shape.hidden),
    ]
    specs += [_linear("lm_head", table, OUTPUTS, "head")] * (not shape.tied)
    specs += [_replicated("positions.bias", (positions, shape.hidden), "bias")] * (positions > 0)
    return _with_adapters(shape, _with_biases(shape, specs))


@lru_cache(maxsize=256)
def block_parameters(shape: Shape, has_experts: bool) -> list[ParameterSpec]:
    latent = departures_of(shape).latent
    specs = [
        *[_norm("input_layernorm", shape.hidden)] * shape.has_pre_norms,
        *(_latent_attention(shape, latent) if latent else _attention(shape)),
    ]
    specs += [_norm("post_attention_layernorm", shape.hidden)] * shape.has_pre_norms
    specs += [_norm(f"{part}_output_norm", shape.hidden) for part in ("attention", "mlp") if shape.has_post_norms]
    if has_experts and (moe := shape.moe):
        specs.append(_replicated("mlp.gate.weight", (moe.experts, shape.hidden), "router"))
        specs += _feed_forward(shape, "mlp.experts", moe.expert_hidden, moe.experts)
        specs += _feed_forward(shape, "mlp.shared_experts", moe.shared_hidden) if moe.shared_hidden else ()
    else:
        specs += _feed_forward(shape, "mlp", shape.ffn_hidden)
    return _with_adapters(shape, _with_biases(shape, specs))


def _attention(shape: Shape) -> Iterator[ParameterSpec]:
    departures = departures_of(shape)
    across_heads = shape.qk_norm_across_heads or departures.wide_qk_norm
    for letter, heads in (("q", shape.heads), ("k", shape.kv_heads), ("v", shape.kv_heads)):
        width = heads * shape.head_dim
        yield _linear(f"self_attn.{letter}_proj", (width, shape.hidden), OUTPUTS)
        if shape.qkv_bias:
            yield ParameterSpec(f"self_attn.{letter}_proj.bias", (width,), "bias", tp_dim=-1, sharded=True)
        if (shape.qk_norm or across_heads) and letter != "v":
            yield _norm(f"self_attn.{letter}_norm", width if across_heads else shape.head_dim)
    yield _linear("self_attn.o_proj", (shape.hidden, shape.heads * shape.head_dim), INPUTS)
    if departures.attention_sinks:
        yield _replicated("self_attn.sinks", (shape.heads,), "bias")


def _latent_attention(shape: Shape, latent: Latent) -> Iterator[ParameterSpec]:
    if latent.query_rank:
        yield _linear("self_attn.q_a_proj", (latent.query_rank, shape.hidden), None)
        yield _norm("self_attn.q_a_layernorm", latent.query_rank)
    yield _linear("self_attn.kv_a_proj", (latent.kv_rank + latent.rope_dim, shape.hidden), None)
    yield _norm("self_attn.kv_a_layernorm", latent.kv_rank)
    yield _linear("self_attn.q_proj", (shape.heads * shape.head_dim, latent.query_rank or shape.hidden), OUTPUTS)
    yield _linear("self_attn.k_proj", (shape.heads * (shape.head_dim - latent.rope_dim), latent.kv_rank), OUTPUTS)
    yield _linear("self_attn.v_proj", (shape.heads * latent.value_dim, latent.kv_rank), OUTPUTS)
    yield _linear("self_attn.o_proj", (shape.hidden, shape.heads * latent.value_dim), INPUTS)


def _feed_forward(shape: Shape, prefix: str, inner: int, *experts: int) -> Iterator[ParameterSpec]:
    role: Role = "experts" if experts else "matrix"
    for name in ("up",) if departures_of(shape).plain_mlp else ("gate", "up"):
        yield _linear(f"{prefix}.{name}_proj", (*experts, inner, shape.hidden), OUTPUTS, role)
    yield _linear(f"{prefix}.down_proj", (*experts, shape.hidden, inner), INPUTS, role)


def _with_biases(shape: Shape, specs: list[ParameterSpec]) -> list[ParameterSpec]:
    """An expert's bias keeps its role, since it is active only with its expert."""
    departures = departures_of(shape)
    roles = ["matrix", "experts", "router"] * departures.biases + ["norm"] * departures.norm_biases
    biases = (
        _replicated(
            spec.name.removesuffix("weight") + "bias",
            spec.size[:-1] or spec.size,
            spec.role if len(spec.size) > 2 else "bias",
        )
        for spec in specs
        if spec.role in roles
    )
    return [*specs, *biases]


def _with_adapters(shape: Shape, specs: list[ParameterSpec]) -> list[ParameterSpec]:
    """Under LoRA, freeze the parameters and add the adapters. They are small, so every rank holds them whole."""
    if not (lora := shape.lora):
        return specs
    adapters = []
    for spec in specs:
        module = spec.name.removesuffix(".weight")
        if spec.is_matrix and module.rpartition(".")[2] in lora.targets:
            *experts, outputs, inputs = spec.size
            # A token passes through top_k experts, which share the rank between them.
            rank = max(1, lora.rank // shape.moe.top_k) if experts and shape.moe else lora.rank
            role: Role = "expert_adapter" if experts else "adapter"
            adapters.append(_replicated(f"{module}.lora_A", (*experts, rank, inputs), role))
            adapters.append(_replicated(f"{module}.lora_B", (*experts, outputs, rank), role))
        elif spec.role in ("embedding", "head") and lora.token_ids:
            adapters.append(_replicated(f"{module}.token_rows", (len(lora.token_ids), shape.hidden), "token_rows"))
    return [*(replace(spec, trainable=False) for spec in specs), *adapters]


@lru_cache(maxsize=64)
def counted_specs(shape: Shape) -> tuple[tuple[int, ParameterSpec], ...]:
    """Each distinct parameter with its number of copies, which is quick to sum however deep the model is."""
    dense = shape.moe.dense_layers if shape.moe else shape.layers
    blocks = ((layers, block_parameters(shape, moe)) for layers, moe in ((dense, False), (shape.layers - dense, True)))
    return tuple((times, spec) for times, specs in ((1, outer_parameters(shape)), *blocks) for spec in specs if times)


def params_total(shape: Shape) -> int:
    """Of the model as it is exported, with any adapters merged."""
    return sum(times * spec.count for times, spec in counted_specs(shape) if spec.role not in ADAPTERS)


def params_trainable(shape: Shape) -> int:
    return sum(times * spec.count for times, spec in counted_specs(shape) if spec.trainable)


@lru_cache(maxsize=64)
def params_active(shape: Shape, matrices_only: bool = False) -> int:
    """Those that one token is computed with: the head counts, and the input embedding does not."""
    return sum(times * active_values(shape, [spec], matrices_only) for times, spec in counted_specs(shape))


def active_values(shape: Shape, specs: Iterable[ParameterSpec], matrices_only: bool) -> int:
    return sum(
        spec.count // shape.moe.experts * shape.moe.top_k if shape.moe and spec.role == "experts" else spec.count
        for spec in specs
        if (spec.is_matrix if matrices_only else spec.role not in ("embedding", *ADAPTERS))
    )


def tensor_sizes(shape: Shape) -> dict[str, tuple[int, ...]]:
    """All that a model's file holds."""
    weights = (weight for weight in parameter_specs(shape) if weight.role not in ADAPTERS)
    return {weight.name: weight.size for weight in weights} | router_bias_sizes(shape)


def trained_sizes(shape: Shape) -> dict[str, tuple[int, ...]]:
    """The tensors that training changes."""
    weights = {weight.name: weight.size for weight in parameter_specs(shape) if weight.trainable}
    return weights if shape.lora else weights | router_bias_sizes(shape)


def router_bias_sizes(shape: Shape) -> dict[str, tuple[int, ...]]:
    """State that is saved with the weights but is no parameter."""
    return {
        f"layers.{layer}.mlp.gate.e_score_correction_bias": (moe.experts,)
        for layer in range(shape.layers)
        if (moe := shape.moe_of(layer)) and moe.router == "sigmoid"
    }
