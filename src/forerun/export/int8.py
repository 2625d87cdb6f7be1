"""Write and read Hugging Face folders with torchao's weight-only int8 quantization, with one scale per row.

The embedding and the head are stored in BF16, because torchao would dequantize a whole int8 embedding for every token.
Routers stay in FP32, because rounding them changes which experts run.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from forerun.arch.families import family_of, shape_of
from forerun.arch.families.checkpoint_layout import loaded_tensors
from forerun.arch.parameters import tensor_sizes
from forerun.core.errors import InputError
from forerun.core.hub import read_json_object
from forerun.core.os_errors import quiet_libraries
from forerun.data import Tokenizer
from forerun.inference.stored_model import StoredModel
from forerun.job.shape import Shape
from forerun.model.tensor_files import Parts

_WEIGHTS = "model.safetensors"
_IN_BF16 = ("embed_tokens.weight", "lm_head.weight")


@contextmanager
def quiet_transformers() -> Iterator[None]:
    with quiet_libraries():
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
        yield


def _contents(shape: Shape) -> dict[str, list[str]]:
    """Map each stored tensor to those of ours whose rows are concatenated in it."""
    return {tensor.names[0]: list(tensor.sizes) for tensor in loaded_tensors(shape, family_of(shape))}


def write_int8(folder: Path, model: StoredModel) -> None:
    """Write a plain folder, for its settings and its empty tensors, and replace the weights with quantized ones."""
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict
    from torchao.quantization import Int8Tensor, Int8WeightOnlyConfig, PerRow
    from transformers import TorchAoConfig

    model.save(folder, torch.bfloat16)
    with safe_open(folder / _WEIGHTS, framework="pt") as file:
        empty = [name for name in file.keys() if 0 in file.get_slice(name).get_shape()]  # noqa: SIM118
        stored = {name: file.get_tensor(name).float() for name in empty}
    (folder / _WEIGHTS).unlink()
    tensors = model.state_dict()
    for hf_name, names in _contents(model.shape).items():
        tensor = tensors[names[0]] if len(names) == 1 else torch.cat([tensors[name] for name in names], dim=-2)
        if names[0] in _IN_BF16:
            tensor = tensor.bfloat16()
        elif tensor.ndim > 1 and not names[0].endswith("mlp.gate.weight"):
            tensor = Int8Tensor.from_hp(tensor, PerRow())
        stored[hf_name] = tensor
    flat, metadata = flatten_tensor_state_dict(stored)
    save_file(flat, folder / _WEIGHTS, metadata | {"format": "pt"})
    (folder / _WEIGHTS).chmod((folder / "config.json").stat().st_mode)  # safetensors makes it private
    config = read_json_object(folder / "config.json") | {"torch_dtype": "float32"}
    config["quantization_config"] = TorchAoConfig(Int8WeightOnlyConfig(set_inductor_config=False)).to_dict()
    if model.shape.moe:
        config["experts_implementation"] = "eager"  # the grouped kernels do not support int8 weights
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def open_in_transformers(folder: Path) -> Any:
    from transformers import AutoModelForCausalLM

    loaded: Any = AutoModelForCausalLM.from_pretrained(folder, use_safetensors=True, output_loading_info=True)
    model, loading = loaded
    if problems := {kind: sorted(names)[:3] for kind, names in loading.items() if names}:
        raise ValueError(problems)
    return model


def read_int8(folder: Path) -> StoredModel:
    """Tensors are dequantized as they are read. This needs neither torchao nor transformers."""
    config = read_json_object(folder / "config.json")
    quantization = config.pop("quantization_config")
    config.pop("experts_implementation", None)
    if '"Int8WeightOnlyConfig"' not in json.dumps(quantization):
        raise InputError(f"{folder} is quantized in a way that Forerun does not read. Give the unquantized model.")
    shape = shape_of(config, str(folder / "config.json"))
    sizes, places = tensor_sizes(shape), {name: item for item in _contents(shape).items() for name in item[1]}

    @torch.no_grad()
    def load(parts: Parts) -> None:
        try:
            for name, (tensor, _) in parts.items():
                hf_name, names = places[name]
                with safe_open(folder / _WEIGHTS, framework="pt") as file:
                    values = _dequantized(file, hf_name)
                if len(names) > 1:
                    values = values.split([sizes[one][-2] for one in names], dim=-2)[names.index(name)]
                tensor.copy_(values.reshape(tensor.shape))
        except (OSError, SafetensorError, RuntimeError) as error:
            raise InputError(f"{folder / _WEIGHTS} cannot be read: {error}. Export or copy it again.") from error

    return StoredModel(shape, Tokenizer.open(str(folder)), load)


def _dequantized(file: Any, name: str) -> Tensor:
    module, _, parameter = name.rpartition(".")
    try:
        values: Tensor = file.get_tensor(name)
    except SafetensorError:
        quantized, zero, scale = (
            file.get_tensor(f"{module}._{parameter}_{part}").float() for part in ("qdata", "zero_point", "scale")
        )
        values = (quantized - zero) * scale
    return values
