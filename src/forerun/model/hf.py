"""Read and write Hugging Face model folders, one tensor at a time."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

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


class _Stored(NamedTuple):
    path: Path
    key: str


def _their_names(name: str, size: Size, family: Family) -> list[str]:
    """transformers stores each expert's matrix separately, so a stacked weight maps to one name per expert."""
    parts = [family.tensor_names.get(part, part) for part in name.split(".")]
    parts = parts if name.startswith("lm_head") else [family.decoder_prefix, *parts]
    if len(size) < 3:
        return [".".join(parts)]
    return [".".join([*parts[:-2], str(expert), *parts[-2:]]) for expert in range(size[0])]


def _family_in(folder: Path) -> Family:
    return family_named(read_json_object(folder / "config.json").get("model_type"))


def class_contents(shape: Shape, family: Family) -> dict[str, list[str]]:
    """Map each tensor of the family's class to the tensors of ours that are concatenated in it along dimension 0.

    An expert's matrix, whose name holds its index, maps to our stack of all the experts.
    """
    contents = defaultdict(list)
    for ours, size in tensor_sizes(shape).items():
        for theirs in _their_names(ours, size, family):
            contents[theirs].append(ours)
    return dict(contents)


def tensor_contents(shape: Shape, folder: Path) -> dict[str, list[str]]:
    """`class_contents` for the class of a model folder, under the names that transformers has once it is loaded."""
    return class_contents(shape, _family_in(folder))


def _their_sizes(shape: Shape, family: Family) -> dict[str, Size]:
    sizes = {name: size[-2:] for name, size in tensor_sizes(shape).items()}
    return {
        theirs: (sum(sizes[name][0] for name in ours), *sizes[ours[0]][1:])
        for theirs, ours in class_contents(shape, family).items()
    }


def find_weights(shape: Shape, folder: Path) -> dict[str, _Stored]:
    """Map each tensor to its file and its key there. Raises unless the folder holds exactly this shape's tensors."""
    places: dict[str, _Stored] = {}
    sizes: dict[str, Size] = {}
    paths, family = weight_files(folder), _family_in(folder)
    for path in paths:
        try:
            with safe_open(path, framework="pt") as file:
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    if name := family.loaded_name(key):
                        _refuse_quantized(path, key, file.get_slice(key).get_dtype())
                        sizes[name], places[name] = tuple(file.get_slice(key).get_shape()), _Stored(path, key)
        except (OSError, SafetensorError) as error:
            raise InputError(f"{path} cannot be read: {error}. Download or copy it again.") from error
    for name, size in _their_sizes(shape, family).items():
        if name not in sizes:
            raise InputError(f"{folder} lacks the tensor {name}, which its config.json requires.")
        if (stored := sizes.pop(name)) != size:
            raise InputError(f"{folder}: the tensor {name} is {list(stored)}, but config.json makes it {list(size)}.")
    for name, size in sizes.items():
        if not (name.endswith("rotary_emb.inv_freq") or 0 in size or _is_copy_of_embedding(name, places, family)):
            raise InputError(f"{folder} holds the tensor {name}, which its config.json does not describe.")
    return places


def _refuse_quantized(path: Path, key: str, dtype: str) -> None:
    if dtype not in ("F64", "F32", "F16", "BF16"):
        raise InputError(f"{path} is quantized: {key} is stored as {dtype}. Give the unquantized model.")


def _is_copy_of_embedding(name: str, places: dict[str, _Stored], family: Family) -> bool:
    def read(stored: _Stored) -> Tensor:
        with safe_open(stored.path, framework="pt") as file:
            tensor: Tensor = file.get_tensor(stored.key)
            return tensor

    (embedding,) = _their_names("embed_tokens.weight", (), family)
    return name == "lm_head.weight" and torch.equal(read(places[name]), read(places[embedding]))


def _copy_to(destination: Tensor, stored: Tensor) -> None:
    """Widen on the device. torch would do it on the host, and send twice the bytes."""
    destination.copy_(stored.to(destination.device) if stored.itemsize < destination.itemsize else stored)


class PretrainedWeights:
    """The tensors of a model folder, under Forerun's names. Only the requested parts are read."""

    def __init__(self, shape: Shape, folder: Path) -> None:
        self._places, self._sizes, self._family = find_weights(shape, folder), tensor_sizes(shape), _family_in(folder)
        self._first_rows = {
            name: sum(self._sizes[earlier][0] for earlier in ours[:index])
            for ours in class_contents(shape, self._family).values()
            for index, name in enumerate(ours)
        }

    @torch.no_grad()
    def load(self, parts: Parts) -> None:
        for name, (tensor, box) in parts.items():
            names, destinations = _their_names(name, self._sizes[name], self._family), [tensor]
            if tensor.ndim == 3:
                names, destinations = names[box.slices[0]], list(tensor)
            places, first_row = [self._places[theirs] for theirs in names], self._first_rows[name]
            slices = box.narrowed(0, first_row, first_row + box.size[0]).slices[-2:]
            with ExitStack() as stack:
                paths = {place.path for place in places}
                files = {path: stack.enter_context(safe_open(path, framework="pt")) for path in paths}
                for (path, key), destination in zip(places, destinations, strict=True):
                    if destination.numel():
                        _copy_to(destination, files[path].get_slice(key)[slices])

    def whole(self, name: str, size: Size) -> Tensor:
        self.load({name: Part(tensor := torch.empty(size), Box.whole(size))})
        return tensor


def export_weights(
    shape: Shape,
    read: Callable[[str, Size], Tensor],
    folder: Path,
    token_ids: Mapping[str, Any] | None = None,
    dtype: torch.dtype = torch.float32,
    stored_dtypes: Mapping[str, torch.dtype] | None = None,
) -> None:
    """Write config.json and the weights. In FP32, the export computes exactly what was trained.

    A tensor that `stored_dtypes` names is stored in that type, and widened to `dtype` when it is loaded.
    """
    family = family_of(shape)
    our_sizes = tensor_sizes(shape)
    our_dtypes = {name: (stored_dtypes or {}).get(name, dtype) for name in our_sizes}
    sizes = _their_sizes(shape, family) | dict(_absent_shared_experts(shape))
    dtypes = dict.fromkeys(sizes, dtype)
    dtypes |= {theirs: our_dtypes[ours[0]] for theirs, ours in class_contents(shape, family).items()}
    # The widest come first, so that all are aligned. Tensors that the class fuses stay neighbours, so writing one after
    # the other concatenates them.
    names = sorted(our_sizes, key=lambda name: -our_dtypes[name].itemsize)
    tensors = (read(name, our_sizes[name]).to("cpu", our_dtypes[name]) for name in names)
    sizes = {name: sizes[name] for name in sorted(sizes, key=lambda name: -dtypes[name].itemsize)}
    path = folder / "model.safetensors"
    write_checksum(path, write_safetensors(path, sizes, tensors, dtypes, **BLANK_CHECKSUM))
    config = config_of(shape) | {"torch_dtype": str(dtype).removeprefix("torch."), **(token_ids or {})}
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _absent_shared_experts(shape: Shape) -> Iterator[tuple[str, Size]]:
    if shape.moe and not shape.moe.shared_hidden and family_of(shape).always_has_shared_experts:
        for layer in range(shape.moe.dense_layers, shape.layers):
            for name, size in (("gate", (0, shape.hidden)), ("up", (0, shape.hidden)), ("down", (shape.hidden, 0))):
                yield f"model.layers.{layer}.mlp.shared_experts.{name}_proj.weight", size
