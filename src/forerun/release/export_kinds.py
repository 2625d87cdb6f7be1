"""Tell the kinds of model apart without loading one, and find out early whether their packages are installed."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from forerun.job.errors import InputError, missing_extra
from forerun.job.hub import read_json_object
from forerun.runs.checkpoints import newest_checkpoint_step
from forerun.runs.folder import RunFolder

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


def check_new_folder(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder. Choose another --out.")


def newest_weights(name: str) -> RunFolder | str:
    """A run whose last checkpoint is not exported yet, or else the name of a Hugging Face folder or hub model."""
    if Path(name).is_file():
        raise InputError(f"{name} is no model. Give a run folder, a Hugging Face folder, a GGUF file or a hub id.")
    if not (run := RunFolder(Path(name))).exists():
        return name
    exported_step = run.identity().exported_step if run.model.exists() else None
    if newest_checkpoint_step(run) > (exported_step or 0):
        return run
    if not run.model.exists():
        raise InputError(f"{name} has no checkpoint yet. `forerun train {name}` goes on with it.")
    return str(run.model)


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
