"""Tiny checkpoints in the forms in which models are published: in a multimodal class, in FP8 and in MXFP4."""

import json

import torch
import transformers
from helpers import (
    EXPERTS,
    GEMMA_4_EDGE,
    GEMMA_4_EXPERTS,
    GPT_OSS,
    LATENT,
    LFM2,
    OLMO,
    OPTION_VARIANTS,
    QWEN_3_5,
    QWEN_3_5_EXPERTS,
    VARIANTS,
    YARN,
    roughen,
    tiny_shape,
)
from safetensors.torch import load_file, save_file

from forerun.arch.families import config_of

SHAPES = VARIANTS | OPTION_VARIANTS
SHAPES |= {"gemma4 edge": GEMMA_4_EDGE, "gemma4 experts": GEMMA_4_EXPERTS}
SHAPES["gpt_oss"] = GPT_OSS | {"window": 9, "global_every": 2, "moe": GPT_OSS["moe"] | {"expert_hidden": 64}}
SHAPES["deepseek_v3"] = LATENT | {"qk_norm": False, "layers": 3, "kv_heads": 4}
SHAPES["deepseek_v3"]["moe"] = EXPERTS | {
    "experts": 8,
    "groups": 2,
    "top_groups": 1,
    "shared_hidden": 16,
    "dense_layers": 1,
}
SHAPES["lfm2"] = LFM2
SHAPES["ministral3"] = {"qk_norm": False, "rope_scaling": YARN, "query_scale_beta": 0.1}
SHAPES["olmo3"] = OLMO | {"window": 9, "global_every": 2}
SHAPES["qwen3_5"] = QWEN_3_5 | {"layers": 3, "tied": True}
SHAPES["qwen3_5_moe"] = QWEN_3_5_EXPERTS | {"layers": 3}

_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_QWEN_VISION |= {"num_position_embeddings": 4, "patch_size": 2}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION_BY_WRAPPER = {
    "gemma3": {"vision_config": _VISION | {"image_size": 28, "patch_size": 14}, "mm_tokens_per_image": 4},
    "gemma4": {"vision_config": _VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}},
    "kimi_k25": {"vision_config": _VISION | {"pos_emb_height": 2, "pos_emb_width": 2}, "projection_hidden_size": 16},
    "qwen3_5": {"vision_config": _QWEN_VISION},
    "qwen3_5_moe": {"vision_config": _QWEN_VISION},
    "mistral3": {"vision_config": _VISION | {"head_dim": 8, "image_size": 28, "patch_size": 14}},
}
# The wrapper and the text model of each multimodal checkpoint.
WRAPPED = {
    "gemma3": ("gemma3", "gemma3_text"),
    "gemma4 edge": ("gemma4", "gemma4 edge"),
    "gemma4 experts": ("gemma4", "gemma4 experts"),
    "kimi_k25": ("kimi_k25", "deepseek_v3"),
    "ministral3": ("mistral3", "ministral3"),
    "mistral3": ("mistral3", "mistral"),
    "qwen3_5": ("qwen3_5", "qwen3_5"),
    "qwen3_5_moe": ("qwen3_5_moe", "qwen3_5_moe"),
}
PROCESSOR_SETTINGS = '{"size": 28}'


def _save(opener, config, folder, dtype):
    torch.manual_seed(0)
    roughen(opener.from_config(transformers.AutoConfig.for_model(**config))).to(dtype).save_pretrained(folder)


def write_text_model(variant, folder, tokenizer=None, dtype=torch.float32):
    _save(transformers.AutoModelForCausalLM, config_of(tiny_shape(**SHAPES[variant])), folder, dtype)
    if tokenizer:
        tokenizer.save(folder)
    return folder


def write_wrapped_model(name, folder, tokenizer=None, dtype=torch.bfloat16):
    model_type, variant = WRAPPED[name]
    shape = tiny_shape(**SHAPES[variant])
    text_config = config_of(shape) | {"pad_token_id": 0}
    config = {"model_type": model_type, "text_config": text_config, "tie_word_embeddings": shape.tied}
    config |= json.loads(json.dumps(_VISION_BY_WRAPPER[model_type]))
    _save(transformers.AutoModelForImageTextToText, config, folder, dtype)
    if model_type == "kimi_k25":  # transformers saves the text model's layers under the tower's name for them
        saved = load_file(folder / "model.safetensors")
        rewrite(folder, {key.replace(".model.blocks.", ".model.layers."): tensor for key, tensor in saved.items()})
    (folder / "preprocessor_config.json").write_text(PROCESSOR_SETTINGS)
    if tokenizer:
        tokenizer.save(folder)
    return folder


def rewrite(folder, tensors=None, **config_keys):
    if tensors is not None:
        contiguous = {key: tensor.contiguous().clone() for key, tensor in tensors.items()}
        save_file(contiguous, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | config_keys))


def store_in_fp8(folder, block=None):
    """Random scales for blocks of this size, or one for each matrix, with an activation's scale beside it."""
    generator = torch.Generator().manual_seed(0)
    tensors = load_file(folder / "model.safetensors")
    for key, weight in list(tensors.items()):
        if "_proj" in key and key.endswith(".weight") and weight.ndim == 2 and "vision" not in key:
            grid = [-(-length // side) for length, side in zip(weight.shape, block, strict=True)] if block else []
            tensors[key] = (100 * weight).to(torch.float8_e4m3fn)
            tensors[f"{key}_scale_inv"] = 0.005 + 0.01 * torch.rand(grid, generator=generator)
            if not block:
                tensors[key.removesuffix("weight") + "activation_scale"] = torch.tensor(0.3)
    scheme = "dynamic" if block else "static"
    table = {"quant_method": "fp8", "weight_block_size": block, "activation_scheme": scheme}
    rewrite(folder, tensors, quantization_config=table)


def store_in_mxfp4(folder):
    """Random bytes take the place of the experts' matrices."""
    generator = torch.Generator().manual_seed(0)
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if key.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(key).shape
        grid = (experts, outputs, inputs // 32)
        tensors[f"{key}_blocks"] = torch.randint(256, (*grid, 16), generator=generator, dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(120, 124, grid, generator=generator, dtype=torch.uint8)
    rewrite(folder, tensors, quantization_config={"quant_method": "mxfp4"})


def open_original_class(folder, **options):
    """By the class that config.json names, which must find exactly its tensors."""
    (class_name,) = json.loads((folder / "config.json").read_text())["architectures"]
    opener = getattr(transformers, class_name)
    model, loading = opener.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **options)
    assert not any(loading.values()), loading
    return model
