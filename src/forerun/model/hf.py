"""Read and write Hugging Face model folders, one tensor at a time."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from forerun.arch.families import config_of, family_named, family_of
from forerun.arch.families.base import Family
from forerun.arch.parameters import tensor_sizes
from forerun.arch.sharding import Box
from forerun.core.errors import InputError
from forerun.core.hub import read_json_object, weight_files
from forerun.core.weights_checksum import BLANK_CHECKSUM, write_checksum
from forerun.job.shape import Shape
from forerun.model.tensor_files import Part, Parts, write_safetensors

Size = tuple[int, ...]


def _their_names(name: str, size: Size, family: Family) -> list[str]:
    """transformers stores each expert's matrix separately, so a stacked weight maps to one name per expert."""
    parts = name.split(".") if name.startswith("lm_head") else ["model", *name.split(".")]
    parts = [family.tensor_names.get(part, part) for part in parts]
    if len(size) < 3:
        return [".".join(parts)]
    return [".".join([*parts[:-2], str(expert), *parts[-2:]]) for expert in range(size[0])]


def _family_in(folder: Path) -> Family:
    return family_named(read_json_object(folder / "config.json").get("model_type"))


def _their_sizes(shape: Shape, family: Family) -> dict[str, Size]:
    return {
        theirs: size[-2:] for ours, size in tensor_sizes(shape).items() for theirs in _their_names(ours, size, family)
    }


def find_weights(shape: Shape, folder: Path) -> dict[str, Path]:
    """Map each tensor to its file. Raises unless the folder holds exactly the tensors of this shape."""
    paths: dict[str, Path] = {}
    sizes: dict[str, Size] = {}
    for path in weight_files(folder):
        try:
            with safe_open(path, framework="pt") as file:
                found = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise InputError(f"{path} cannot be read: {error}. Download or copy it again.") from error
        sizes |= found
        paths |= dict.fromkeys(found, path)
    for name, size in _their_sizes(shape, _family_in(folder)).items():
        if name not in sizes:
            raise InputError(f"{folder} lacks the tensor {name}, which its config.json requires.")
        if (stored := sizes.pop(name)) != size:
            raise InputError(f"{folder}: the tensor {name} is {list(stored)}, but config.json makes it {list(size)}.")
    for name, size in sizes.items():
        if not (name.endswith("rotary_emb.inv_freq") or 0 in size or _is_copy_of_embedding(name, paths)):
            raise InputError(f"{folder} holds the tensor {name}, which its config.json does not describe.")
    return paths


def _is_copy_of_embedding(name: str, paths: dict[str, Path]) -> bool:
    def read(key: str) -> Tensor:
        with safe_open(paths[key], framework="pt") as file:
            tensor: Tensor = file.get_tensor(key)
            return tensor

    return name == "lm_head.weight" and torch.equal(read(name), read("model.embed_tokens.weight"))


class PretrainedWeights:
    """The tensors of a model folder, under Forerun's names. Only the requested parts are read."""

    def __init__(self, shape: Shape, folder: Path) -> None:
        self._paths, self._sizes, self._family = find_weights(shape, folder), tensor_sizes(shape), _family_in(folder)

    @torch.no_grad()
    def load(self, parts: Parts) -> None:
        for name, (tensor, box) in parts.items():
            names, destinations = _their_names(name, self._sizes[name], self._family), [tensor]
            if tensor.ndim == 3:
                names, destinations = names[box.slices[0]], list(tensor)
            with ExitStack() as stack:
                files = {
                    path: stack.enter_context(safe_open(path, framework="pt"))
                    for path in set(map(self._paths.__getitem__, names))
                }
                for theirs, destination in zip(names, destinations, strict=True):
                    if destination.numel():
                        destination.copy_(files[self._paths[theirs]].get_slice(theirs)[box.slices[-2:]])

    def whole(self, name: str, size: Size) -> Tensor:
        self.load({name: Part(tensor := torch.empty(size), Box.whole(size))})
        return tensor


def import_weights(shape: Shape, parts: Parts, folder: Path) -> None:
    PretrainedWeights(shape, folder).load(parts)


def export_weights(
    shape: Shape,
    read: Callable[[str, Size], Tensor],
    folder: Path,
    token_ids: Mapping[str, Any] | None = None,
    dtype: torch.dtype = torch.float32,
) -> None:
    """Write config.json and the weights. In FP32, the export computes exactly what was trained."""
    path, tensors = folder / "model.safetensors", (read(name, size) for name, size in tensor_sizes(shape).items())
    sizes = _their_sizes(shape, family_of(shape)) | dict(_absent_shared_experts(shape))
    write_checksum(path, write_safetensors(path, sizes, tensors, dtype, **BLANK_CHECKSUM))
    config = config_of(shape) | {"torch_dtype": str(dtype).removeprefix("torch."), **(token_ids or {})}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _absent_shared_experts(shape: Shape) -> Iterator[tuple[str, Size]]:
    if shape.moe and not shape.moe.shared_hidden and family_of(shape).always_has_shared_experts:
        for layer in range(shape.moe.dense_layers, shape.layers):
            for name, size in (("gate", (0, shape.hidden)), ("up", (0, shape.hidden)), ("down", (shape.hidden, 0))):
                yield f"model.layers.{layer}.mlp.shared_experts.{name}_proj.weight", size
