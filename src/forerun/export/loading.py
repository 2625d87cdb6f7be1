"""Find a model in any format: a run folder, RUN@STEP, a hub id, a Hugging Face or int8 folder, or a GGUF file."""

from pathlib import Path

import torch

from forerun.core.extras import require_extra
from forerun.export.int8 import read_int8
from forerun.inference.language_model import LanguageModel, default_device
from forerun.inference.model_formats import is_gguf, is_int8_folder
from forerun.inference.stored_model import StoredModel, find_unquantized
from forerun.runs.listener import Listener


def find_model(name: str, listener: Listener) -> StoredModel:
    listener.stage("Loading the model")
    if is_gguf(name):
        require_extra("gguf", "Opening a GGUF file")
        from forerun.export.gguf.file import read_gguf

        return read_gguf(Path(name))
    if is_int8_folder(name):
        return read_int8(Path(name))
    return find_unquantized(name, listener)


def open_model(name: str, listener: Listener, device: torch.device | None = None) -> LanguageModel:
    """Load all weights in FP32, by default on a GPU if there is one."""
    stored = find_model(name, listener)
    return LanguageModel(stored.decoder(device or default_device()), stored.tokenizer)
