"""A model's files, and an engine that has been seen to answer with them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from forerun.job.errors import InputError
from forerun.job.hub import WEIGHT_INDEX, model_folder, weight_files
from forerun.release.engine import Address, Engine, running
from forerun.release.engine_choice import Serving, check_exposure, choose_engine, launch_of
from forerun.release.export_kinds import is_gguf, newest_weights
from forerun.release.probe import Client, ServerError
from forerun.release.probe_replay import Replay, answered_by, begins_otherwise
from forerun.runs.folder import RunFolder
from forerun.runs.listener import Listener

_SETTINGS = (
    *("config.json", "generation_config.json", WEIGHT_INDEX, "chat_template.jinja", "chat_template.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
)


def model_files(name: str, scratch: Path, listener: Listener) -> Path:
    """`scratch`/model.gguf or `scratch`/model: links to the model's own files, and to nothing else beside them."""
    if is_gguf(name):
        (scratch / "model.gguf").symlink_to(Path(name).resolve())
        return scratch / "model.gguf"
    folder = scratch / "model"
    if isinstance(found := newest_weights(name), RunFolder):
        import torch

        from forerun.release.loading import open_model

        open_model(name, listener, torch.device("cpu")).export(folder)
        return folder
    source = model_folder(found, [*_SETTINGS, "model*.safetensors"])
    if not (source / "config.json").is_file():
        raise InputError(f"{name} has no config.json. Give a run folder, a Hugging Face folder or a GGUF file.")
    folder.mkdir()
    for path in (*weight_files(source), *(source / file for file in _SETTINGS)):
        if path.exists():
            (folder / path.name).symlink_to(path.resolve())
    return folder


@contextmanager
def started(
    model: Path, host: str, port: int, serving: Serving, listener: Listener
) -> Iterator[tuple[Engine, Address]]:
    engine = choose_engine(model, serving.engine)
    check_exposure(engine, host, serving.key)
    address = Address.free(host, port)
    listener.stage(f"Starting {engine}")
    with TemporaryDirectory(prefix="forerun-") as scratch:
        try:
            launch = launch_of(model, engine, address, serving, Path(scratch))
        except OSError as error:
            raise ServerError(f"The model cannot be handed to {engine}: {error}.") from error
        with running(launch) as server:
            yield server, address


def check_start(engine: Engine, address: Address, serving: Serving, recorded: Replay | None) -> None:
    """Raises unless the engine wants its key, and answers much as the model did at promotion."""
    if serving.key:
        try:
            Client(address.url).call("/v1/completions", {"model": serving.name, "prompt": "The", "max_tokens": 1})
        except ServerError as error:
            if error.status != 401:
                raise
        else:
            raise ServerError(f"{engine.name} answers without the API key.")
    now = answered_by(engine.client, recorded or Replay())
    if recorded and 2 * (count := begins_otherwise(recorded, now)) > len(now.exchanges):
        raise ServerError(f"{count} of its {len(now.exchanges)} answers are not those recorded at promotion.")
