"""OLMo 2: norms after attention and feed-forward instead of before them, and a QK norm across all heads."""

from forerun.arch.families.base import NO_TOKEN_IDS, Config, Family
from forerun.core.errors import InputError
from forerun.job.shape import Shape


class Olmo2(Family):
    model_type, class_name = "olmo2", "Olmo2ForCausalLM"
    needs = "no window, no experts and no qkv_bias"
    config_defaults = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
    block_options = {"qk_norm": True, "qk_norm_across_heads": True, "norm_placement": "post"}
    tensor_names = {
        "attention_output_norm": "post_attention_layernorm",
        "mlp_output_norm": "post_feedforward_layernorm",
    }
    gguf_can_tie_head = False

    def computes(self, shape: Shape) -> bool:
        return not (shape.window or shape.moe or shape.qkv_bias)

    def write(self, shape: Shape) -> Config:
        return super().write(shape) | NO_TOKEN_IDS

    def gguf_architecture(self, shape: Shape) -> str:
        if shape.heads * shape.head_dim != shape.hidden:
            raise InputError("llama.cpp's olmo2 graph needs model.heads x head_dim = hidden. Use --format hf.")
        return "olmo2"
