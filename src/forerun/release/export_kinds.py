"""Tell the kinds of export apart, and find out early whether their packages are installed."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from forerun.job.errors import InputError, missing_extra
from forerun.job.hub import read_json_object

if TYPE_CHECKING:
    import torch

    from forerun.data import Tokenizer
    from forerun.model.decoder import Decoder

_MODULES_OF_EXTRA = {
    "gguf": ("gguf",),
    "int8": ("torchao", "transformers", "accelerate"),
    "mlflow": ("mlflow", "sqlalchemy", "alembic"),
    "serve": ("transformers", "accelerate", "fastapi", "uvicorn", "openai"),
}


def require_extra(extra: str, purpose: str) -> None:
    if not all(map(find_spec, _MODULES_OF_EXTRA[extra])):
        raise missing_extra(extra, purpose)


def is_gguf(name: str | Path) -> bool:
    if Path(name).suffix.lower() != ".gguf" or Path(name).is_dir():
        return False
    if not Path(name).exists():
        raise InputError(f"{name} does not exist. `forerun export MODEL --out {name}` writes it.")
    return True


def is_quantized_folder(name: str | Path) -> bool:
    config = Path(name, "config.json")
    return config.is_file() and bool(read_json_object(config).get("quantization_config"))


def open_converted(name: str, device: "torch.device") -> "tuple[Decoder, Tokenizer] | None":
    """Of a GGUF file or an int8 folder. None for any other model."""
    if is_gguf(name):
        require_extra("gguf", "Opening a GGUF file")
        from forerun.release.gguf_file import read_gguf

        return read_gguf(Path(name), device)
    if is_quantized_folder(name):
        from forerun.release.int8 import read_int8

        return read_int8(Path(name), device)
    return None
