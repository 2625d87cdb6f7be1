"""Serve a model's files or a registered version, and check the server before reporting it as ready."""

import re
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from forerun.core.errors import InputError, RunFailedError
from forerun.core.hub import WEIGHT_INDEX, model_folder, weight_files
from forerun.inference.client import Client, ServerError
from forerun.inference.engine import Address, Engine, ServerOptions, check_exposure, choose_engine, engine_command
from forerun.inference.model_formats import Checkpoint, is_gguf, newest_weights
from forerun.runs.listener import Listener
from forerun.serve.gateway import ContextLimit, gateway
from forerun.serve.registry import PRODUCTION, Reference, find_run, open_registry
from forerun.serve.replay import REPLAY_FILE, Replay, count_changed_prefixes, replay_on_server

_CONFIG_FILES = (
    *("config.json", "generation_config.json", WEIGHT_INDEX, "chat_template.jinja", "chat_template.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
)


@dataclass(frozen=True)
class Server:
    details: dict[str, Any]  # what `--json` prints
    _engine: Engine

    def wait(self, listener: Listener) -> None:
        """Forward the engine's log until interrupted. Raises RunFailedError if the engine stops."""
        self._engine.wait(listener.say)


@contextmanager
def serve_model(model: str, uri: str | None, options: ServerOptions, listener: Listener) -> Iterator[Server]:
    """If the production version fails its startup check, its predecessors are tried in turn."""
    with ExitStack() as stack:
        if (reference := Reference.parse(model)) is None:
            files = model_files(model, Path(stack.enter_context(TemporaryDirectory(prefix="forerun-"))), listener)
            yield stack.enter_context(_checked_server(files, options, None, listener))
            return
        registry = stack.enter_context(open_registry(uri, reference.name))
        wanted, failed = registry.get(reference.which), []
        for version in chain([wanted], registry.predecessors(wanted) if reference.which == PRODUCTION else ()):
            try:
                files, replay_file = registry.model(version), registry.file(version, REPLAY_FILE)
                recorded = Replay.read(replay_file) if replay_file else None
                server = stack.enter_context(_checked_server(files, options, recorded, listener))
                break
            except RunFailedError as error:
                listener.say(f"Version {version.number} of {registry.name} failed its startup check. {error}")
                failed.append(version.number)
        else:
            raise RunFailedError(f"No eligible version of {registry.name} passed its startup check.")
        server.details.update(version=version.number, failed_versions=failed)
        yield server


@contextmanager
def _checked_server(files: Path, options: ServerOptions, replay: Replay | None, listener: Listener) -> Iterator[Server]:
    with start_engine(files, options, listener) as (engine, address):
        listener.stage("Checking its answers")
        _check_startup(engine, address, options, replay)
        details = {"url": engine.client.url, "host": address.host, "model": options.name, "engine": engine.name}
        yield Server(details | {"api_key_needed": bool(options.key), "version": None, "failed_versions": []}, engine)


def default_name(model: str) -> str:
    if reference := Reference.parse(model):
        return reference.name
    name = Path(run.path if (run := find_run(model)) else model).absolute().name.removesuffix(".gguf")
    return re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII).lstrip(".-")[:100] or "model"


def model_files(name: str, scratch: Path, listener: Listener) -> Path:
    """Return `scratch`/model.gguf or `scratch`/model, which links to the model's own files and no others."""
    if is_gguf(name):
        (scratch / "model.gguf").symlink_to(Path(name).resolve())
        return scratch / "model.gguf"
    folder = scratch / "model"
    if isinstance(found := newest_weights(name, listener), Checkpoint):
        from forerun.inference.stored_model import find_checkpoint

        find_checkpoint(found).save(folder)
        return folder
    source = model_folder(found, [*_CONFIG_FILES, "model*.safetensors"])
    if not (source / "config.json").is_file():
        raise InputError(f"{name} has no config.json. Give a run folder, a Hugging Face folder or a GGUF file.")
    folder.mkdir()
    for path in (*weight_files(source), *(source / file for file in _CONFIG_FILES)):
        if path.exists():
            (folder / path.name).symlink_to(path.resolve())
    return folder


@contextmanager
def start_engine(model: Path, options: ServerOptions, listener: Listener) -> Iterator[tuple[Engine, Address]]:
    engine = choose_engine(model, options.engine)
    check_exposure(engine, options.host, options.key)
    address = Address.free(options.host, options.port)
    listener.stage(f"Starting {engine}")
    with TemporaryDirectory(prefix="forerun-") as scratch, ExitStack() as stack:
        # Without an API key, the gateway listens at the address, and only it knows the engine's key.
        inner = options if options.key or engine == "transformers" else replace(options, key=secrets.token_hex(16))
        others = (other for other in iter(Address.free, None) if other.port != address.port)
        try:
            command = engine_command(model, engine, address if options.key else next(others), inner, Path(scratch))
        except OSError as error:
            raise ServerError(f"The model's files cannot be staged for {engine}: {error}.") from error
        server = stack.enter_context(Engine(command))
        if not options.key:
            limit = ContextLimit.of(model) if engine == "transformers" else None
            stack.enter_context(gateway(address, command, options.name, limit))
            server.client = Client(address.url)
        yield server, address


def _check_startup(engine: Engine, address: Address, options: ServerOptions, recorded: Replay | None) -> None:
    """Raise ServerError unless the engine enforces its key and mostly answers as it did at promotion."""
    if options.key:
        try:
            Client(address.url).call("/v1/completions", {"model": options.name, "prompt": "The", "max_tokens": 1})
        except ServerError as error:
            if error.status != 401:
                raise
        else:
            raise ServerError(f"{engine.name} answers without the API key.")
    now = replay_on_server(engine.client, recorded or Replay())
    if recorded and 2 * (count := count_changed_prefixes(recorded, now)) > len(now.exchanges):
        raise ServerError(f"{count} of its {len(now.exchanges)} answers differ from those recorded at promotion.")
