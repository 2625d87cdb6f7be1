"""A model's settings and tensors, under the names of its llama.cpp graph."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from forerun.arch.families import family_of
from forerun.arch.parameters import tensor_sizes
from forerun.core.errors import InputError
from forerun.job.schema import RopeScaling
from forerun.job.shape import Rope, Shape
from forerun.model.rope import frequencies_of

_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "attention_output_norm": "post_attention_norm",
    "mlp_output_norm": "post_ffw_norm",
    "self_attn.o_proj": "attn_output",
    "mlp.gate": "ffn_gate_inp",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{
        f"mlp.{ours}{part}_proj": f"ffn_{part}{theirs}"
        for part in ("gate", "up", "down")
        for ours, theirs in (("", ""), ("experts.", "_exps"), ("shared_experts.", "_shexp"))
    },
}
_GATING = {"softmax": 1, "sigmoid": 2}


def architecture_of(shape: Shape) -> str:
    family = family_of(shape)
    if 0 < shape.window < shape.context and not family.gguf_has_window:
        raise InputError(
            f"llama.cpp has no graph for this model with a sliding window (model.window = {shape.window}). Add "
            f"--context {shape.window}, within which the window changes nothing, or use --format hf."
        )
    architecture = family.gguf_architecture(shape)
    if (scaling := shape.rope_scaling) and not _has_scaling(scaling, bool(_rope_factor_tensors(shape, architecture))):
        what = "YaRN with settings other than its defaults" if scaling.kind == "yarn" else f"type {scaling.kind}"
        raise InputError(f"llama.cpp's {architecture} graph has no model.rope_scaling of {what}. Use --format hf.")
    return architecture


def _rope_factor_tensors(shape: Shape, architecture: str) -> tuple[str, ...]:
    return ("rope_freqs",) if architecture == "llama" else family_of(shape).gguf_rope_factor_tensors


def _has_scaling(scaling: RopeScaling, has_factor_tensors: bool) -> bool:
    if scaling.kind != "yarn":
        return scaling.kind == "linear" or has_factor_tensors
    usual = RopeScaling(type="yarn", factor=scaling.factor, original_context=scaling.original_context)
    same_blend = scaling.betas == usual.betas and scaling.truncate is not False
    return same_blend and scaling.factor >= 1 and math.isclose(scaling.magnitude, usual.magnitude, rel_tol=1e-4)


def _scaling_settings(scaling: RopeScaling | None) -> dict[str, Any]:
    if scaling is None or scaling.kind == "llama3":
        return {}
    settings: dict[str, Any] = {"type": scaling.kind, "factor": float(scaling.factor)}
    if scaling.kind == "longrope":  # its factors are tensors
        settings = {"attn_factor": float(scaling.magnitude)}
    if scaling.original_context:
        settings["original_context_length"] = scaling.original_context
    return {f"rope.scaling.{key}": value for key, value in settings.items()}


def settings_of(shape: Shape) -> dict[str, Any]:
    """The keys under the architecture's name."""
    architecture = architecture_of(shape)
    settings: dict[str, Any] = {
        "block_count": shape.layers,
        "context_length": shape.context,
        "embedding_length": shape.hidden,
        "feed_forward_length": shape.ffn_hidden,
        "vocab_size": shape.vocab,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_dim,
        "attention.value_length": shape.head_dim,
        "attention.layer_norm_rms_epsilon": float(shape.norm_eps),
        "rope.dimension_count": shape.rotary_dim,
        "rope.freq_base": float(shape.rope_theta),
    }
    if moe := shape.moe:
        width = "feed_forward_length" if architecture == "llama" else "expert_feed_forward_length"
        settings |= {"expert_count": moe.experts, "expert_used_count": moe.top_k, width: moe.expert_hidden}
        if architecture == "glm4moe":
            settings |= {
                "leading_dense_block_count": moe.dense_layers,
                "expert_shared_count": max(1, moe.shared_hidden // moe.expert_hidden),
                "expert_gating_func": _GATING[moe.router],
                "expert_weights_norm": moe.normalize_top_k,
                "expert_weights_scale": 1.0,
            }
    return settings | _scaling_settings(shape.rope_scaling) | family_of(shape).gguf_settings(shape)


def their_name(name: str, architecture: str, module_names: Mapping[str, str] = _NAMES) -> str:
    prefix = ""
    if name.startswith("layers."):
        _, layer, name = name.split(".", 2)
        prefix = f"blk.{layer}."
    module, _, kind = name.rpartition(".")
    if kind == "e_score_correction_bias":
        return f"{prefix}exp_probs_b.bias"
    if module == "post_attention_layernorm" and architecture == "glm4moe":
        return f"{prefix}post_attention_norm.{kind}"
    return f"{prefix}{module_names[module]}.{kind}"


@lru_cache(maxsize=4)
def _contents(shape: Shape) -> dict[str, dict[str, tuple[int, ...]]]:
    """Map each tensor of the file to the sizes of our tensors that are concatenated in it along dimension 0."""
    architecture, module_names = architecture_of(shape), {**_NAMES, **family_of(shape).gguf_module_names}
    contents: dict[str, dict[str, tuple[int, ...]]] = defaultdict(dict)
    for name, size in tensor_sizes(shape).items():
        contents[their_name(name, architecture, module_names)][name] = size
    return contents


def reordered(name: str, tensor: Tensor, shape: Shape, back: bool = False) -> Tensor:
    """Some graphs, such as `llama`, rotate neighbouring channels. transformers and the rest pair a head's halves."""
    if not (".q_proj." in name or ".k_proj." in name):
        return tensor
    if not (architecture_of(shape) == "llama" or family_of(shape).gguf_interleaves_rope):
        return tensor
    half = shape.head_dim // 2
    by_head = tensor.reshape(-1, *((half, 2) if back else (2, half)), *tensor.shape[1:])
    return by_head.transpose(1, 2).flatten(0, 2)


def _converted(name: str, tensor: Tensor, shape: Shape, back: bool = False) -> Tensor:
    """llama.cpp stores a norm's whole gain. The query norm's also carries any attention scale that the graph lacks."""
    if not name.endswith("norm.weight"):
        return reordered(name, tensor, shape, back)
    offset, scale = float(bool(shape.zero_centered_norms)), 1.0
    if ".q_norm." in name:
        scale = math.sqrt(family_of(shape).gguf_query_scalar(shape) / (shape.query_pre_attn_scalar or shape.head_dim))
    return tensor.float() / scale - offset if back else (tensor.float() + offset) * scale


def our_tensor(name: str, shape: Shape, read: Callable[[str, torch.Size], Tensor]) -> Tensor:
    """The inverse of `their_tensors`, for one tensor. `read` returns a tensor of the file, given its name and size."""
    theirs, sizes = next((theirs, sizes) for theirs, sizes in _contents(shape).items() if name in sizes)
    rows = [size[0] for size in sizes.values()]
    parts = read(theirs, torch.Size((sum(rows), *sizes[name][1:]))).split(rows)
    return _converted(name, parts[list(sizes).index(name)], shape, back=True)


def their_tensors(shape: Shape, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    architecture = architecture_of(shape)
    for theirs, ours in _contents(shape).items():
        parts = [_converted(name, tensors[name], shape) for name in ours]
        yield theirs, torch.cat(parts) if len(parts) > 1 else parts[0]
    if shape.tied and not family_of(shape).gguf_can_tie_head:
        yield "output.weight", tensors["embed_tokens.weight"]
    if shape.rope_scaling and shape.rope_scaling.kind in ("llama3", "longrope"):
        # LongRoPE's two tensors get the same factors, so that the size of the server's cache cannot change the model.
        for name in _rope_factor_tensors(shape, architecture):
            yield f"{name}.weight", _rope_factors(shape)
    if architecture == "glm4moe" and (moe := shape.moe):
        # The graph always has a router bias and a shared expert. Zeros stand in for those that the model lacks.
        for layer in range(moe.dense_layers, shape.layers):
            if moe.router == "softmax":
                yield f"blk.{layer}.exp_probs_b.bias", torch.zeros(moe.experts)
            if not moe.shared_hidden:
                yield f"blk.{layer}.ffn_gate_shexp.weight", torch.zeros(moe.expert_hidden, shape.hidden)
                yield f"blk.{layer}.ffn_up_shexp.weight", torch.zeros(moe.expert_hidden, shape.hidden)
                yield f"blk.{layer}.ffn_down_shexp.weight", torch.zeros(shape.hidden, moe.expert_hidden)


def _rope_factors(shape: Shape) -> Tensor:
    """How many times more slowly each pair of channels turns than without scaling."""
    scaled, cpu = Rope(shape.rotary_dim, shape.rope_theta, shape.rope_scaling, shape.context), torch.device("cpu")
    return frequencies_of(scaled._replace(scaling=None), cpu) / frequencies_of(scaled, cpu)
