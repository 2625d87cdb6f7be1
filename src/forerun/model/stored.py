"""Tensors in a checkpoint folder: safetensors files, read and written in their own precision."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor


def save_tensors(tensors: Mapping[str, Tensor], folder: Path, kind: str) -> None:
    save_file(dict(tensors), folder / f"{kind}.safetensors")


@torch.no_grad()
def load_tensors(tensors: Mapping[str, Tensor], folder: Path, kind: str) -> None:
    with safe_open(folder / f"{kind}.safetensors", framework="pt") as file:
        for name, tensor in tensors.items():
            tensor.copy_(file.get_tensor(name))
