"""Families that can be planned but not trained. Only what a plan and its launch file need is read."""

from collections.abc import Callable

from forerun.arch.families.base import Config, Family
from forerun.job.block_options import LatentAttentionOptions
from forerun.job.shape import Shape


class PlanOnlyFamily(Family):
    trainable = False

    def __init__(self, model_type: str, read_keys: Callable[[Config], Config]) -> None:
        self.model_type, self._read_keys = model_type, read_keys

    def read(self, config: Config) -> Shape:
        return Shape.model_validate(self._read_keys(config))


def _common(config: Config) -> Config:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    return {
        "layers": config["num_hidden_layers"],
        "hidden": hidden,
        "heads": heads,
        "kv_heads": config.get("num_key_value_heads") or heads,
        "head_dim": config.get("head_dim") or hidden // heads,
        "ffn_hidden": config["intermediate_size"],
        "vocab": config["vocab_size"],
        "context": config.get("max_position_embeddings", 4096),
        "tied": config.get("tie_word_embeddings", False),
        "rope_theta": config.get("rope_theta") or (config.get("rope_parameters") or {}).get("rope_theta", 10_000.0),
        "norm_eps": config.get("rms_norm_eps", 1e-5),
    }


def _gpt2(config: Config) -> Config:
    hidden, positions = config["n_embd"], config.get("n_positions", 1024)
    renamed = {"hidden_size": hidden, "num_attention_heads": config["n_head"], "num_hidden_layers": config["n_layer"]}
    renamed |= {"intermediate_size": config.get("n_inner") or 4 * hidden, "max_position_embeddings": positions}
    renamed["rms_norm_eps"] = config.get("layer_norm_epsilon", 1e-5)
    options = {"ungated_mlp": True, "biases": True, "layer_norm": True, "learned_positions": positions}
    return _common({"tie_word_embeddings": True} | config | renamed) | options


def _deepseek(config: Config) -> Config:
    """Without the extra layer that predicts a second token, as transformers builds it."""
    rope_dim, width = config["qk_rope_head_dim"], config["moe_intermediate_size"]
    latent = LatentAttentionOptions(
        query_rank=config.get("q_lora_rank") or 0,
        kv_rank=config["kv_lora_rank"],
        rope_dim=rope_dim,
        value_dim=config["v_head_dim"],
    )
    moe = {"experts": config["n_routed_experts"], "top_k": config["num_experts_per_tok"], "expert_hidden": width}
    moe["shared_hidden"] = (config.get("n_shared_experts") or 0) * width
    moe["dense_layers"] = config.get("first_k_dense_replace", 0)
    is_v2 = config["model_type"] == "deepseek_v2"
    moe["router"] = config.get("scoring_func", "softmax" if is_v2 else "sigmoid")
    moe["balance"] = "bias" if moe["router"] == "sigmoid" else "loss"
    moe["normalize_top_k"] = config.get("norm_topk_prob", not is_v2)
    own = {
        "head_dim": config["qk_nope_head_dim"] + rope_dim,
        "moe": moe,
        "mixers": ["latent_attention"],
        "latent_attention": latent,
    }
    return _common({"rms_norm_eps": 1e-6} | config) | own


_READERS = {"gpt2": _gpt2, "deepseek_v2": _deepseek}
PLAN_ONLY = [PlanOnlyFamily(model_type, read_keys) for model_type, read_keys in _READERS.items()]
