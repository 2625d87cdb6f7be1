"""transformers' server. With continuous batching it queues requests, but ignores stop strings and the context's end."""

import asyncio
import json
import re
import sys
import threading
from dataclasses import replace
from pathlib import Path

import httpx

from forerun.core.errors import InputError
from forerun.core.extras import require_extra
from forerun.core.hub import read_json_object
from forerun.data import Tokenizer
from forerun.data.chat.messages import messages_of
from forerun.data.chat.tokenization import ChatTokenizer
from forerun.data.typed_tokens import TypedTokens
from forerun.inference.adapters.base import (
    COMPLETION_PATHS,
    LENGTH_KEYS,
    UNLIMITED,
    Adapter,
    Capacity,
    EngineRequest,
    Json,
    check_prompt_fits,
    requested_tokens,
    stage_folder,
)
from forerun.inference.client import Client
from forerun.inference.engine_process import EngineCommand
from forerun.inference.model_formats import is_quantized_folder
from forerun.inference.sampling_defaults import SamplingDefaults

_BLOCK_TOKENS = 32
_BATCH_TOKENS = 512
_DEFAULT_MAX_TOKENS = 1024  # as in transformers
_ALMOST_ONE = 1 - 1e-9  # exactly 1 in FP32


class TransformersAdapter(Adapter):
    name = "transformers"
    routes = re.compile(r"GET /(health|v1/models)|POST /v1/(completions|chat/completions|responses)")

    def __init__(self, model: Path, served_name: str, cache_tokens: int) -> None:
        super().__init__(model, served_name, cache_tokens)
        self._config = read_json_object(model / "config.json")
        self._chat = ChatTokenizer(Tokenizer.open(str(model)))
        self._tokenizer_lock = threading.Lock()  # tokenizing takes hundreds of bytes for each character
        self._sampling = SamplingDefaults.from_generation_config(self._chat.tokenizer.generation_config)

    @classmethod
    def check_model(cls, model: Path) -> None:
        require_extra("serve", "Serving a folder")
        if is_quantized_folder(model):
            require_extra("int8", "Serving an int8 folder")

    def stage(self, scratch: Path, unix_socket: Path) -> EngineCommand:
        tokenizer = self._chat.tokenizer
        folder = scratch / self.served_name
        # A request can change only the settings that are not neutral in the file. `prepare` sends the temperature.
        adjustable = replace(
            self._sampling,
            temperature=_ALMOST_ONE,
            top_k=self._sampling.top_k or 2**30,
            top_p=min(self._sampling.top_p, _ALMOST_ONE),
        )
        stage_folder(self.model, tokenizer, adjustable, folder)
        is_qwen = str(self._config.get("model_type")).startswith("qwen")
        if is_qwen and "<|im_start|>" not in str(tokenizer.chat_template):
            _add_response_template(folder / "tokenizer_config.json", sorted(TypedTokens(tokenizer).text_in_prompts))
        # Naming the model on the command line stops requests from loading any other.
        arguments = [sys.executable, "-P", str(Path(__file__).with_name("transformers_main.py"))]
        arguments += [str(unix_socket), self.served_name, "--continuous-batching", "--log-level", "warning"]
        blocks = -(-self.cache_tokens // _BLOCK_TOKENS)
        arguments += ["--cb-block-size", str(_BLOCK_TOKENS), "--cb-num-blocks", str(blocks)]
        arguments += ["--cb-max-batch-tokens", str(_BATCH_TOKENS)]
        return EngineCommand(arguments, {"HF_HUB_DISABLE_PROGRESS_BARS": "1"})

    def read_capacity(self, client: Client) -> Capacity:
        text_config = self._config.get("text_config") or self._config
        return Capacity(min(text_config.get("max_position_embeddings") or UNLIMITED, self.cache_tokens))

    async def prepare(self, path: str, body: Json, capacity: Capacity, engine: httpx.AsyncClient) -> EngineRequest:
        if body.get("temperature") is None and "temperature" not in str(body.get("generation_config")):
            body = body | {"temperature": self._sampling.temperature}
        if path not in COMPLETION_PATHS:
            return EngineRequest(path, body)
        max_tokens = requested_tokens(body) or _DEFAULT_MAX_TOKENS
        prompt_tokens = await asyncio.to_thread(self._count_prompt_tokens, body)
        check_prompt_fits(prompt_tokens, capacity)
        body = {key: value for key, value in body.items() if key not in LENGTH_KEYS}
        body["max_tokens"] = min(max_tokens, capacity.context_tokens - prompt_tokens)
        return EngineRequest(path, body, stops=_stop_strings(body))

    def _count_prompt_tokens(self, body: Json) -> int:
        with self._tokenizer_lock:
            try:
                if "messages" in body:
                    return len(self._chat.prompt_ids(messages_of(body["messages"]), tools=body.get("tools")))
                return len(self._chat.tokenizer.encode_prompt(body["prompt"]))
            except (InputError, KeyError, TypeError, ValueError):
                return 0  # the engine reports what is wrong with the request


def _stop_strings(body: Json) -> tuple[str, ...]:
    given = body.get("stop")
    stops = given if isinstance(given, list) else [given]
    return tuple(stop for stop in stops if stop and isinstance(stop, str))


def _add_response_template(tokenizer_config: Path, closing_tokens: list[str]) -> None:
    """transformers expects Qwen's chat markers from every Qwen model, and echoes the prompt without them."""
    fields = {
        "reasoning_content": {"open": "<think>", "close": "</think>", "content": "text"},
        "content": {"close": closing_tokens, "content": "text"},
    }
    replies = {"defaults": {"role": "assistant"}, "start_anchor_pattern": r"\Z", "fields": fields}
    config = {"response_template": replies} | read_json_object(tokenizer_config)
    tokenizer_config.write_text(json.dumps(config), encoding="utf-8")
