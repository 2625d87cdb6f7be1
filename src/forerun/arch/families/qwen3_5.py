"""Qwen3.5 and Qwen3.6: Gated DeltaNet in most layers, and attention with an output gate in the others."""

from forerun.arch.families.base import CONFIG_KEYS, Config, read_expert_counts
from forerun.arch.families.hybrid import HybridFamily
from forerun.arch.families.rope_config import rope_table_name
from forerun.job.shape import MoeShape, Shape

_DEFAULT_ROPE_FRACTION = 0.25
_DEFAULT_ATTENTION_INTERVAL = 4
# The module for multi-token prediction is not used, and the recurrence's state is always in FP32.
_UNUSED_KEYS = ("mtp_num_hidden_layers", "mtp_use_dedicated_embeddings", "mamba_ssm_dtype")
# They give some channels an image's row or column as their position. In text, all three positions are equal.
_IMAGE_ROPE_KEYS = ("mrope_section", "mrope_interleaved")


class Qwen35(HybridFamily):
    model_type = "qwen3_5_text"
    class_name = "Qwen3_5ForCausalLM"
    needs = (
        'model.qk_norm = true, "delta_net" and "attention" as its mixers, no window and no qkv_bias. Any experts must '
        'be in every layer, with model.moe.shared_gate = true, router = "softmax", balance = "loss" and normalize_top_k'
    )
    config_defaults = {"num_key_value_heads": 4, "head_dim": 256}
    fixed_config = {"attn_output_gate": True, "output_gate_type": "swish", "mlp_only_layers": []}
    block_options = {"qk_norm": True, "zero_centered_norms": True, "attention_gate": True}
    free_options = ("mixers", "delta_net", "rope_fraction")
    layer_types = {"delta_net": "linear_attention", "attention": "full_attention"}
    mixer_config_keys = {
        "delta_net": {
            "key_heads": "linear_num_key_heads",
            "value_heads": "linear_num_value_heads",
            "key_dim": "linear_key_head_dim",
            "value_dim": "linear_value_head_dim",
            "conv_width": "linear_conv_kernel_dim",
        }
    }

    def computes(self, shape: Shape) -> bool:
        return shape.qk_norm and not shape.qkv_bias and self.has_mixers_of(shape) and self._has_experts_of(shape)

    def _has_experts_of(self, shape: Shape) -> bool:
        return shape.moe is None

    def ignores_tensor(self, name: str, shape: Shape) -> bool:
        return name.startswith("mtp.")

    def default_layer_types(self, unread: Config, layers: int) -> list[str]:
        interval = unread.pop("full_attention_interval", _DEFAULT_ATTENTION_INTERVAL)
        return ["linear_attention" if (layer + 1) % interval else "full_attention" for layer in range(layers)]

    def read_options(self, unread: Config, sizes: Config) -> Config:
        for key in _UNUSED_KEYS:
            unread.pop(key, None)
        table = rope_table_name(unread)
        rope = {key: value for key, value in (unread.get(table) or {}).items() if key not in _IMAGE_ROPE_KEYS}
        fraction = rope.pop("partial_rotary_factor", unread.pop("partial_rotary_factor", _DEFAULT_ROPE_FRACTION))
        unread[table] = rope
        return super().read_options(unread, sizes) | {"rope_fraction": fraction}

    def write(self, shape: Shape) -> Config:
        return super().write(shape) | {"partial_rotary_factor": shape.rope_fraction or 1.0}


class Qwen35Moe(Qwen35):
    model_type = "qwen3_5_moe_text"
    class_name = "Qwen3_5MoeForCausalLM"
    config_keys = {**CONFIG_KEYS, "ffn_hidden": "shared_expert_intermediate_size"}
    config_defaults = {**Qwen35.config_defaults, "num_key_value_heads": 2}
    fixed_config = {**Qwen35.fixed_config, "norm_topk_prob": True}
    free_options = (*Qwen35.free_options, "moe.shared_gate")
    tensor_names = {"mlp.shared_experts": "mlp.shared_expert"}
    expert_storage = "fused"

    def _has_experts_of(self, shape: Shape) -> bool:
        moe = shape.moe
        if moe is None or moe.dense_layers or not moe.shared_gate:
            return False
        return moe.router == "softmax" and moe.balance == "loss" and moe.normalize_top_k

    def read_experts(self, unread: Config, ffn_hidden: int) -> Config:
        unread.pop("intermediate_size", None)  # some copies have it, though no layer is dense
        widths = {"expert_hidden": unread.pop("moe_intermediate_size"), "shared_hidden": ffn_hidden}
        return read_expert_counts(unread) | widths | {"shared_gate": True}

    def write_experts(self, moe: MoeShape) -> Config:
        return {
            "num_experts": moe.experts,
            "moe_intermediate_size": moe.expert_hidden,
            "shared_expert_intermediate_size": moe.shared_hidden,
        }
