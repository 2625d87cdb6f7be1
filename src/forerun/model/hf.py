"""Read and write Hugging Face folders, a tensor or a file at a time."""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from forerun.job.errors import InputError
from forerun.job.hf_config import config_of, family_of
from forerun.job.hub import WEIGHT_INDEX, weight_files
from forerun.job.shape import Shape
from forerun.model.decoder import Decoder

_MAX_FILE_BYTES = 4 * 2**30
_MIXTRAL_NAMES = {"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


def stored_tensors(name: str, tensor: Tensor, family: str) -> Iterator[tuple[str, Tensor]]:
    """Views of one of our tensors under transformers' names, which keep each expert apart."""
    parts = name.split(".") if name.startswith("lm_head") else ["model", *name.split(".")]
    if family == "mixtral":
        parts = [_MIXTRAL_NAMES.get(part, part) for part in parts]
    if "experts" not in parts:
        yield ".".join(parts), tensor
        return
    for expert, matrix in enumerate(tensor):
        yield ".".join([*parts[:-2], str(expert), *parts[-2:]]), matrix


@torch.no_grad()
def import_weights(model: Decoder, folder: Path) -> None:
    family = family_of(model.shape)
    with ExitStack() as open_files:
        files: dict[str, Any] = {}
        for path in weight_files(folder):
            try:
                file = open_files.enter_context(safe_open(path, framework="pt"))
            except (OSError, SafetensorError) as error:
                raise InputError(f"{path} cannot be read: {error}. Download or copy it again.") from error
            files |= dict.fromkeys(file.keys(), file)
        for name, tensor in model.state_dict().items():
            for stored_name, destination in stored_tensors(name, tensor, family):
                if stored_name not in files:
                    raise InputError(f"{folder} lacks the tensor {stored_name}, which its config.json calls for.")
                stored = files.pop(stored_name).get_tensor(stored_name)
                if stored.shape != destination.shape:
                    sizes = f"is {list(stored.shape)}, but config.json makes it {list(destination.shape)}"
                    raise InputError(f"{folder}: the tensor {stored_name} {sizes}.")
                destination.copy_(stored)
        for name, file in files.items():
            if not _is_redundant(model, name, file.get_tensor(name)):
                raise InputError(f"{folder} holds the tensor {name}, for which its config.json has no place.")


def _is_redundant(model: Decoder, name: str, stored: Tensor) -> bool:
    if name == "lm_head.weight":
        embedding = model.embed_tokens.weight
        return torch.equal(stored.to(embedding), embedding)
    return name.endswith("rotary_emb.inv_freq") or stored.numel() == 0


def export_weights(
    shape: Shape, tensors: Iterable[tuple[str, Tensor]], folder: Path, start_id: int | None, end_id: int
) -> None:
    """Write config.json and the FP32 masters, so that the export computes exactly what was trained."""
    family = family_of(shape)
    stored = (item for name, tensor in tensors for item in stored_tensors(name, tensor.detach(), family))
    names_by_file, total_bytes = [], 0
    for number, content in enumerate(_file_loads(stored, _absent_shared_experts(shape))):
        save_file(content, folder / f"{number}.partial", metadata={"format": "pt"})
        names_by_file.append(list(content))
        total_bytes += sum(tensor.nbytes for tensor in content.values())
    files = len(names_by_file)
    weight_map: dict[str, str] = {}
    for number, names in enumerate(names_by_file):
        file_name = "model.safetensors" if files == 1 else f"model-{number + 1:05d}-of-{files:05d}.safetensors"
        (folder / f"{number}.partial").rename(folder / file_name)
        weight_map |= dict.fromkeys(names, file_name)
    token_ids = {"bos_token_id": end_id if start_id is None else start_id, "eos_token_id": end_id}
    documents: dict[str, Any] = {
        "config.json": config_of(shape) | {"torch_dtype": "float32", **token_ids},
        "generation_config.json": token_ids,
    }
    if files > 1:
        documents[WEIGHT_INDEX] = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    for file_name, document in documents.items():
        (folder / file_name).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")


def _file_loads(stored: Iterable[tuple[str, Tensor]], content: dict[str, Tensor]) -> Iterator[dict[str, Tensor]]:
    size_bytes = 0
    for name, tensor in stored:
        if size_bytes and size_bytes + tensor.nbytes > _MAX_FILE_BYTES:
            yield content
            content, size_bytes = {}, 0
        content[name] = tensor.to("cpu", torch.float32, copy=True).contiguous()
        size_bytes += tensor.nbytes
    yield content


def _absent_shared_experts(shape: Shape) -> dict[str, Tensor]:
    """dots1 always builds a shared expert, of width 0 if need be."""
    if not shape.moe or shape.moe.shared_hidden or family_of(shape) != "dots1":
        return {}
    return {
        f"model.layers.{layer}.mlp.shared_experts.{name}_proj.weight": torch.empty(size)
        for layer in range(shape.moe.dense_layers, shape.layers)
        for name, size in (("gate", (0, shape.hidden)), ("up", (0, shape.hidden)), ("down", (shape.hidden, 0)))
    }
