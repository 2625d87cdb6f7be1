"""A decoder with its tokenizer: load it, save it and generate text with it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch

from forerun.core.files import folder_written_whole
from forerun.core.host_memory import free_host_bytes
from forerun.data import Tokenizer
from forerun.data.chat.tokenization import ChatTokenizer
from forerun.inference.model_formats import check_new_folder
from forerun.inference.stored_model import StoredModel, find_unquantized
from forerun.model.decoder import Decoder
from forerun.model.generation import Sampling, generate
from forerun.model.hf import export_weights
from forerun.model.unused_parts import UnusedParts
from forerun.runs.listener import Listener

_WEIGHTS_SHARE = 0.8  # of free memory: activations and the KV cache need the rest


class Reply(NamedTuple):
    text: str
    ids: list[int]  # without the stop token
    finish_reason: str  # "stop" or "length"


@dataclass(frozen=True)
class LanguageModel:
    decoder: Decoder
    tokenizer: Tokenizer

    def export(self, out: Path, unused: UnusedParts | None = None) -> None:
        check_new_folder(out)
        with folder_written_whole(out.resolve()) as folder:
            tensors = self.decoder.state_dict()
            token_ids = self.tokenizer.token_ids
            export_weights(self.decoder.shape, lambda name, _: tensors[name], folder, token_ids, unused=unused)
            self.tokenizer.save(folder)

    def generate_text(self, prompt: str, sampling: Sampling) -> str:
        """Return the continuation, without the prompt."""
        return self.continuations([self.tokenizer.encode_prompt(prompt) or [self.tokenizer.opening_id]], sampling)[0]

    def generate_reply(self, messages: list[dict[str, Any]], sampling: Sampling, tools: Any = None) -> str:
        return self.continuations([ChatTokenizer(self.tokenizer).prompt_ids(messages, tools=tools)], sampling)[0]

    def continuations(
        self, prompts: list[list[int]], sampling: Sampling, on_progress: Callable[[int], None] = lambda _: None
    ) -> list[str]:
        tokenizer = self.tokenizer
        new_ids = generate(self.decoder, prompts, sampling, tokenizer.stop_ids, tokenizer.vocab_size, on_progress)
        return [self.text_after(prompt, ids) for prompt, ids in zip(prompts, new_ids, strict=True)]

    def replies(
        self, prompts: Iterable[list[int]], sampling: Sampling, samples: int = 1, skip: int = 0
    ) -> Iterator[list[Reply]]:
        """Each prompt's samples, in the order of the prompts, but for the first `skip`. Prompts are read as needed."""
        tokenizer = self.tokenizer
        for prompt in islice(prompts, skip, None):
            rows = generate(self.decoder, [prompt] * samples, sampling, tokenizer.stop_ids, tokenizer.vocab_size)
            reasons = ["length" if len(ids) == sampling.max_tokens else "stop" for ids in rows]
            yield [Reply(self.text_after(prompt, ids), ids, reason) for ids, reason in zip(rows, reasons, strict=True)]

    def text_after(self, prompt_ids: list[int], new_ids: list[int]) -> str:
        """Decode the new ids with their prompt, because some tokenizers drop a leading space."""
        return self.tokenizer.decode(prompt_ids + new_ids).removeprefix(self.tokenizer.decode(prompt_ids))


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return free_host_bytes()
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached_bytes


def load_to_fit(stored: StoredModel, listener: Listener, device: torch.device) -> LanguageModel:
    """The model computes in FP32. Its matrices are held in BF16 if FP32 ones would not fit the device."""
    fits = torch.float32.itemsize * stored.params <= _WEIGHTS_SHARE * _free_bytes(device)
    if not fits:
        listener.say("The weights do not fit in memory in FP32, so they are held in BF16, which rounds FP32 weights.")
    return LanguageModel(stored.decoder(device, torch.float32 if fits else torch.bfloat16), stored.tokenizer)


def open_unquantized(name: str, listener: Listener, device: torch.device) -> LanguageModel:
    """Load a run folder's newest weights, RUN@STEP, a Hugging Face folder or a hub model."""
    return load_to_fit(find_unquantized(name, listener), listener, device)
