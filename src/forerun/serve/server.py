"""Serve a model's files or a registered version, and check the server before reporting it as ready."""

import ipaddress
import re
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from forerun.arch.families.wrappers import wrapper_of
from forerun.core.errors import InputError, RunFailedError
from forerun.core.hub import (
    PROCESSOR_FILES,
    WEIGHT_INDEX,
    fetch_processor_files,
    is_staged_run,
    model_folder,
    name_in_stage,
    read_json_object,
    split_run_name,
    weight_files,
)
from forerun.inference.client import KEY_VARIABLE, Client, ServerError
from forerun.inference.engine import ADAPTERS, LOOPBACK, ServerOptions, choose_engine, run_engine
from forerun.inference.engine_process import EngineProcess
from forerun.inference.model_formats import Checkpoint, is_adapter, is_gguf, newest_weights
from forerun.runs.listener import Listener
from forerun.serve.gateway import run_gateway
from forerun.serve.registry import PRODUCTION, Reference, find_run, open_registry
from forerun.serve.replay import REPLAY_FILE, Replay, count_changed_prefixes, replay_on_server
from forerun.serve.upstream import Upstream

_CONFIG_FILES = (
    *("config.json", "generation_config.json", WEIGHT_INDEX, "chat_template.jinja", "chat_template.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
)


class Endpoint(NamedTuple):
    client: Client  # calls the gateway, with the API key
    host: str


@dataclass(frozen=True)
class Server:
    details: dict[str, Any]  # what `--json` prints
    _engine: EngineProcess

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
    with start_engine(files, options, listener) as (endpoint, engine):
        listener.stage("Checking its answers")
        _check_answers(endpoint.client, replay)
        details = {"url": endpoint.client.url, "host": endpoint.host, "model": options.name, "engine": engine.name}
        yield Server(details | {"api_key_needed": bool(options.key), "version": None, "failed_versions": []}, engine)


def default_name(model: str) -> str:
    if reference := Reference.parse(model):
        return reference.name
    whole_run, _ = split_run_name(model)
    run = find_run(model)
    path = whole_run if is_staged_run(whole_run) else run.path if run else Path(model)
    name = path.absolute().name.removesuffix(".gguf")
    return re.sub(r"[^\w.-]+", "-", name, flags=re.ASCII).lstrip(".-")[:100] or "model"


def model_files(name: str, scratch: Path, listener: Listener) -> Path:
    """Return `scratch`/model.gguf or `scratch`/model, which links to the model's own files and no others."""
    if is_gguf(name):
        (scratch / "model.gguf").symlink_to(Path(name).resolve())
        return scratch / "model.gguf"
    folder = scratch / "model"
    found = newest_weights(name_in_stage(name), listener)
    if isinstance(found, Checkpoint) or is_adapter(found):
        from forerun.inference.stored_model import open_found

        listener.stage("Writing the model for the engine")
        open_found(found).save(folder)
        return folder
    source = model_folder(found, [*_CONFIG_FILES, "model*.safetensors"])
    if not (source / "config.json").is_file():
        raise InputError(f"{name} has no config.json. Give a run folder, a Hugging Face folder or a GGUF file.")
    if wrapper_of(read_json_object(source / "config.json")):
        fetch_processor_files(found)
    folder.mkdir()
    for path in (*weight_files(source), *(source / file for file in (*_CONFIG_FILES, *PROCESSOR_FILES))):
        if path.exists():
            (folder / path.name).symlink_to(path.resolve())
    return folder


@contextmanager
def start_engine(model: Path, options: ServerOptions, listener: Listener) -> Iterator[tuple[Endpoint, EngineProcess]]:
    """Run the model's engine, with the gateway in front of it."""
    name = choose_engine(model, options.engine)
    check_exposure(options.host, options.key)
    _listen(options.host, options.port).close()  # fail before the model loads, but accept no one until it has
    listener.stage(f"Starting {name}")
    adapter = ADAPTERS[name](model, options.name, options.cache_tokens)
    with run_engine(adapter) as engine, _listen(options.host, options.port) as server_socket:
        upstream = Upstream(adapter, engine.unix_socket, adapter.read_capacity(engine.client))
        host, port = server_socket.getsockname()[:2]
        with run_gateway(server_socket, upstream, options.key):
            yield Endpoint(Client(_local_url(host, port), options.key), host), engine


def check_exposure(host: str, key: str | None) -> None:
    try:
        is_local = ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_local = host == "localhost"
    if not is_local and not key:
        raise InputError(f"--host {host} needs an API key. Put one in {KEY_VARIABLE}, or give --api-key-file.")


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        server_socket = socket.create_server(address, family=family, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"Cannot listen on {host}, port {port}: {reason}. Change --host or --port.") from None
    server_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or small writes would wait 40 ms
    return server_socket


def _local_url(host: str, port: int) -> str:
    host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _check_answers(client: Client, recorded: Replay | None) -> None:
    """Raise ServerError unless the engine answers, and mostly as it did at promotion."""
    now = replay_on_server(client, recorded or Replay())
    if recorded and 2 * (count := count_changed_prefixes(recorded, now)) > len(now.exchanges):
        raise ServerError(f"{count} of its {len(now.exchanges)} answers differ from those recorded at promotion.")
