"""Inference engines (transformers, llama.cpp, vLLM): choose one, build its command line, and run its server."""

import ipaddress
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import psutil

from forerun.core.errors import InputError
from forerun.core.extras import require_extra
from forerun.core.hub import WEIGHT_INDEX, read_json_object, weight_files
from forerun.data import Tokenizer
from forerun.inference.client import KEY_VARIABLE, Client, ServerError
from forerun.inference.model_formats import is_gguf, is_quantized_folder

LOOPBACK = "127.0.0.1"
_START_SECONDS, _LAST_OUTPUT_SECONDS = 1800, 30
_SHOWN_LINES = 12
# Credentials that an engine does not need, and keys that would lock us out of it.
_HIDDEN_ENV = ("MLFLOW_", "AWS_", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "LLAMA_API_KEY", "VLLM_API_KEY", KEY_VARIABLE)
_OFFLINE = ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_DISABLE_UPDATE_CHECK", "DO_NOT_TRACK")
ENGINES = ("transformers", "llama.cpp", "vllm")
MODEL_ALIAS = "forerun"  # every server also accepts this model name
LLAMA_INSTALL_HINT = "Install it with `micromamba install -c conda-forge llama.cpp` or `brew install llama.cpp`."
_SLOTS, _BLOCK_TOKENS, _BATCH_TOKENS = 8, 32, 512
# With continuous batching, transformers ignores sampling options that generation_config.json does not set.
_SAMPLING = {"do_sample": True, "temperature": 0.8, "top_p": 0.95, "top_k": 40}


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def free(cls, host: str = LOOPBACK, port: int = 0) -> "Address":
        """Check that the port is free, so that no other server is mistaken for ours. Port 0 picks a free one."""
        try:
            family, _, _, _, bound = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            with socket.socket(family) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind(bound)
                return cls(*probe.getsockname()[:2])
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", error)
            raise InputError(f"Cannot listen on {host}, port {port}: {reason}. Change --host or --port.") from None

    @property
    def url(self) -> str:
        host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(self.host, self.host)
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"


class EngineCommand(NamedTuple):
    engine: str
    command: list[str]
    variables: dict[str, str]
    folder: Path
    address: Address
    key: str | None


class Engine:
    """A server process. Entering waits until it is ready, and exiting stops it."""

    def __init__(self, spec: EngineCommand) -> None:
        self.name, self.client, self._key = spec.engine, Client(spec.address.url, spec.key), spec.key
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_HIDDEN_ENV)}
        self._guard = subprocess.Popen(
            [sys.executable, "-I", "-S", Path(__file__).with_name("engine_guard.py"), *spec.command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=spec.folder,
            env=inherited | dict.fromkeys(_OFFLINE, "1") | spec.variables,
            start_new_session=True,
        )
        self._lines: deque[str] = deque(maxlen=_SHOWN_LINES)
        self._on_line: Callable[[str], None] = lambda _: None
        self._reader = threading.Thread(target=self._read_output, daemon=True)
        self._reader.start()

    def _read_output(self) -> None:
        assert self._guard.stdout is not None
        with self._guard.stdout as output:
            for raw in output:
                if line := raw.decode(errors="replace").rstrip():
                    line = line.replace(self._key, "***") if self._key else line
                    self._lines.append(line)
                    with suppress(OSError):  # an engine whose output is not read would block
                        self._on_line(line)

    def _stopped(self) -> ServerError:
        self._reader.join(_LAST_OUTPUT_SECONDS)
        return ServerError("\n  ".join([f"The {self.name} server stopped. Its last output:", *self._lines]))

    def __enter__(self) -> Self:
        try:
            self._wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self._guard.poll() is None:
            try:
                self.client.call("/health", timeout_seconds=5)
                return
            except ServerError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.05)
        raise self._stopped()

    def wait(self, on_line: Callable[[str], None]) -> None:
        """Forward the engine's log, and raise ServerError when it stops."""
        self._on_line = on_line
        self._guard.wait()
        raise self._stopped()

    def __exit__(self, *_: object) -> None:
        assert self._guard.stdin is not None
        self._on_line = lambda _: None
        self._guard.stdin.close()
        self._guard.wait()


@dataclass(frozen=True)
class ServerOptions:
    name: str = "model"  # the model name in requests
    engine: str | None = None
    key: str | None = None
    cache_tokens: int = 16_384
    host: str = LOOPBACK
    port: int = 0


def find_program(name: str) -> str | None:
    """Search PATH and Python's own folder, because a virtual environment may not be activated."""
    found = shutil.which(name, path=os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)]))
    return found and str(Path(found).absolute())


def choose_engine(model: Path, wanted: str | None) -> str:
    if wanted not in (None, *ENGINES):
        raise InputError(f"--engine {wanted} is not one of {', '.join(ENGINES)}.")
    gguf, quantized = is_gguf(model), is_quantized_folder(model)
    # vLLM's Qwen and dots1 models ignore the per-layer sliding windows in layer_types.
    windowed = not gguf and "sliding_attention" in (read_json_object(model / "config.json").get("layer_types") or ())
    suits_vllm = find_program("vllm") and not (quantized or windowed)
    engine = wanted or ("llama.cpp" if gguf else "vllm" if suits_vllm else "transformers")
    if engine == "vllm" and windowed:
        raise InputError("vLLM does not support this model's per-layer sliding windows. Leave out --engine.")
    if gguf != (engine == "llama.cpp"):
        raise InputError("llama.cpp serves GGUF files, and the other engines serve folders. Leave out --engine.")
    if engine == "llama.cpp" and not find_program("llama-server"):
        raise InputError(f"Serving a GGUF file needs llama.cpp's llama-server. {LLAMA_INSTALL_HINT}")
    if engine == "vllm" and not find_program("vllm"):
        raise InputError("--engine vllm needs `vllm` on the path.")
    if engine == "transformers":
        require_extra("serve", "Serving a folder")
        if quantized:
            require_extra("int8", "Serving an int8 folder")
    return engine


def check_exposure(engine: str, host: str, key: str | None) -> None:
    try:
        local = ipaddress.ip_address(host).is_loopback
    except ValueError:
        local = host == "localhost"
    advice = "Serve a GGUF export, or stay on 127.0.0.1 behind a proxy that checks keys."
    if engine == "transformers" and not local:
        raise InputError(f"--host {host} is refused: transformers' server cannot check an API key. {advice}")
    if engine == "transformers" and key:
        raise InputError(
            f"transformers' server cannot check an API key. Serve a GGUF export, or unset {KEY_VARIABLE} and leave "
            "out --api-key-file to serve on 127.0.0.1 without one."
        )
    if engine == "vllm" and not local:
        raise InputError(f"--host {host} is refused: vLLM does not check the API key at /invocations. {advice}")
    if not local and not key:
        raise InputError(f"--host {host} needs an API key. Put one in {KEY_VARIABLE}, or give --api-key-file.")


def engine_command(model: Path, engine: str, address: Address, options: ServerOptions, scratch: Path) -> EngineCommand:
    """The engine runs in `scratch`, where the model's path is just its name."""
    name, key, tokens = options.name, options.key, options.cache_tokens
    if engine == "llama.cpp":
        (scratch / f"{name}.gguf").symlink_to(model.resolve())
        command = [find_program("llama-server"), "--model", f"{name}.gguf", "--alias", name]
        command += ["--threads", llama_cpp_threads(), "--parallel", str(_SLOTS)]
        command += ["--kv-unified", "--ctx-size", str(tokens)]
        # By default, /slots shows clients each other's prompts, and the log shows the end of the API key.
        command += ["--offline", "--no-webui", "--no-slots", "--verbosity", "1", "--log-colors", "off"]
        variables = {"LLAMA_API_KEY": key} if key else {}
    elif engine == "vllm":
        _stage_model(model, scratch / name)
        command = [find_program("vllm"), "serve", name, "--load-format", "safetensors"]
        command += ["--served-model-name", *dict.fromkeys([name, MODEL_ALIAS])]
        variables = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"} | ({"VLLM_API_KEY": key} if key else {})
    else:
        _stage_model(model, scratch / name)
        # Naming the model on the command line stops requests from loading any other.
        command = [sys.executable, "-P", "-m", "transformers.cli.transformers", "serve", name, "--continuous-batching"]
        command += ["--cb-block-size", str(_BLOCK_TOKENS), "--cb-num-blocks", str(-(-tokens // _BLOCK_TOKENS))]
        command += ["--cb-max-batch-tokens", str(_BATCH_TOKENS), "--log-level", "warning"]
        variables = {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    command += ["--host", address.host, "--port", str(address.port)]
    return EngineCommand(engine, list(map(str, command)), variables, scratch, address, key)


def llama_cpp_threads() -> str:
    """llama.cpp counts the machine's cores, not those that this process may use."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return asked if asked.isdecimal() else str(min(allowed, psutil.cpu_count(logical=False) or allowed))


def _stage_model(model: Path, folder: Path) -> None:
    """Link only the safetensors, so that the engine cannot load a pickle or code, and write the chat settings."""
    tokenizer = Tokenizer.open(str(model)).with_chat_template()
    tokenizer.save(folder)
    is_qwen = str(read_json_object(model / "config.json").get("model_type")).startswith("qwen")
    if is_qwen and "<|im_start|>" not in str(tokenizer.chat_template):
        _add_response_template(folder / "tokenizer_config.json", list(tokenizer.special_tokens()))
    for path in (*weight_files(model), model / "config.json", model / WEIGHT_INDEX):
        if path.exists():
            (folder / path.name).symlink_to(path.resolve())
    settings = tokenizer.generation_config
    neutral = (None, False, 0, 1)
    settings |= {key: value for key, value in _SAMPLING.items() if settings.get(key) in neutral}
    (folder / "generation_config.json").write_text(json.dumps(settings), encoding="utf-8")


def _add_response_template(tokenizer_config: Path, closing_tokens: list[str]) -> None:
    """transformers expects Qwen's chat markers from every Qwen model, and echoes the prompt without them."""
    fields = {
        "reasoning_content": {"open": "<think>", "close": "</think>", "content": "text"},
        "content": {"close": closing_tokens, "content": "text"},
    }
    replies = {"defaults": {"role": "assistant"}, "start_anchor_pattern": r"\Z", "fields": fields}
    config = {"response_template": replies} | read_json_object(tokenizer_config)
    tokenizer_config.write_text(json.dumps(config), encoding="utf-8")
