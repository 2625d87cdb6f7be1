"""Find a model's files, in a folder or on the Hugging Face hub."""

import json
import re
from pathlib import Path
from typing import Any

from forerun.core.errors import InputError

WEIGHT_INDEX = "model.safetensors.index.json"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w./-]*)?")  # with a branch, tag or commit after the @
_QUIET_SECONDS = 3


def is_hub_id(name: str) -> bool:
    return _HUB_ID.fullmatch(name) is not None and not name.endswith(".json")


def run_and_step(name: str) -> tuple[Path, int] | None:
    """Split RUN@STEP."""
    run, _, step = name.rpartition("@")
    is_checkpoint = step.isdecimal() and len(step) < 20 and Path(run, "run.json").is_file() and not Path(name).exists()
    return (Path(run), int(step)) if is_checkpoint else None


def anchor_model_name(name: str, base: Path) -> str:
    """Make a path absolute, and leave a preset or a hub id as it is. A run folder stands for its export."""
    path = base / Path(name).expanduser()
    if (path / "run.json").is_file():
        return str((path / "model").resolve())
    if (found := run_and_step(str(path))) is not None:
        return f"{found[0].resolve()}@{found[1]}"
    return name if is_hub_id(name) and not path.exists() else str(path.resolve())


def model_folder(name: str, file_patterns: list[str]) -> Path:
    """Return the folder `name`, or download the hub files that match the patterns."""
    if Path(name).is_dir():
        return Path(name)
    if not is_hub_id(name):
        raise InputError(f"{name} is not a folder. Give a model's folder or a hub id such as Qwen/Qwen3-0.6B.")
    from huggingface_hub import snapshot_download
    from tqdm.auto import tqdm

    class LateBar(tqdm):  # type: ignore[misc]
        """A progress bar that appears only on a terminal, and only for a slow download."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*arguments, **options | {"delay": _QUIET_SECONDS, "leave": False, "disable": None})

    repository, _, revision = name.partition("@")
    try:
        return Path(
            snapshot_download(repository, revision=revision or None, allow_patterns=file_patterns, tqdm_class=LateBar)
        )
    except Exception as error:  # the hub's HTTP library, and so its errors, differ between versions
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{name} is not a folder, and it could not be downloaded from the hub: {reason}") from error


def weights_folder(name: str) -> Path:
    return model_folder(name, ["config.json", "model*.safetensors", WEIGHT_INDEX])


def weight_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    if (folder / WEIGHT_INDEX).exists():
        return [
            folder / name
            for name in sorted(set(read_json_object(folder / WEIGHT_INDEX).get("weight_map", {}).values()))
        ]
    raise InputError(f"{folder} has no model.safetensors. Pickled weights (.bin, .pt) are never read: convert them.")


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(value, dict):
        raise InputError(f"{path} should hold a JSON object.")
    return value
