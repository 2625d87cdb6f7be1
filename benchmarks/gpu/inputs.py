"""Generated text, a tokenizer and weights, so that the benchmarks need no network."""

import json
import shutil
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.gpu.jobs import Benchmark
from forerun.arch import parameter_specs
from forerun.data import Tokenizer
from forerun.job.shape import Shape
from forerun.model.hf import export_weights
from forerun.model.initialization import initial_std
from forerun.train.device import find_machine

_WORDS = 200
_TOKENIZER_VOCAB = 1024  # enough for a token for each word
# Of the logarithm of a text's length. A tenth of the texts are then over twice the mean.
_LENGTH_SPREAD = 0.8
_MAX_LENGTH_OVER_MEAN = 1.9  # of a chat, so that it fits in a sequence
_MIN_WORDS = 10


@cache
def _words() -> np.ndarray:
    letters = np.random.default_rng(0).choice(list("aeioutnsrlmk"), (_WORDS, 4))
    return np.array(["".join(word) for word in letters])


def _text(random: np.random.Generator, tokens: float) -> str:
    """Zipf-distributed words, which load experts unevenly as real text does."""
    ranks = _WORDS ** random.random(max(_MIN_WORDS, int(tokens)))
    return " ".join(_words()[ranks.astype(int) - 1]) + "."


def _records(benchmark: Benchmark) -> Iterator[dict[str, Any]]:
    """Half of a chat is its prompt. A system prompt, or a pair's prompt, is half of all tokens."""
    random = np.random.default_rng(1)
    mean = benchmark.mean_text_tokens
    system_prompt = {"role": "system", "content": _text(random, mean / 2)}
    tokens_left = float(benchmark.dataset_tokens)
    while tokens_left > 0:
        tokens = mean * random.lognormal(-(_LENGTH_SPREAD**2) / 2, _LENGTH_SPREAD)
        if benchmark.is_fine_tune:
            tokens = min(tokens, _MAX_LENGTH_OVER_MEAN * mean)
        if benchmark.data == "documents":
            yield {"text": _text(random, tokens)}
        elif benchmark.data == "pairs":
            yield {key: _text(random, tokens / 2) for key in ("prompt", "chosen", "rejected")}
            tokens *= 2
        elif benchmark.data == "chats":
            yield {"messages": _turns(random, tokens)}
        else:
            yield {"messages": [system_prompt, *_turns(random, tokens / 2)]}
            tokens = (mean + tokens) / 2
        tokens_left -= tokens


def _turns(random: np.random.Generator, tokens: float) -> list[dict[str, str]]:
    return [{"role": role, "content": _text(random, tokens / 2)} for role in ("user", "assistant")]


def write_dataset(benchmark: Benchmark, path: Path) -> None:
    with path.open("w") as file:
        file.writelines(json.dumps(record) + "\n" for record in _records(benchmark))


def write_tokenizer(folder: Path) -> Tokenizer:
    tokenizer = Tokenizer.train([" " + " ".join(_words())], _TOKENIZER_VOCAB).with_chat_template()
    tokenizer.save(folder)
    return tokenizer


def provide_weights(shape: Shape, folder: Path) -> None:
    """Write random BF16 weights and a tokenizer, in place of those of any other shape that the folder holds."""
    shape = shape.model_copy(update={"lora": None})
    marker = folder / "shape.json"
    if marker.exists() and marker.read_text() == shape.model_dump_json():
        return
    shutil.rmtree(folder, ignore_errors=True)
    tokenizer = write_tokenizer(folder)
    specs = {spec.name: spec for spec in parameter_specs(shape)}
    generator = torch.Generator(find_machine().kind).manual_seed(0)

    def drawn(name: str, size: tuple[int, ...]) -> torch.Tensor:
        spec = specs[name]
        if spec.role in ("norm", "bias"):
            return torch.ones(size) if spec.role == "norm" else torch.zeros(size)
        values = torch.randn(size, generator=generator, device=generator.device)
        return values.mul_(initial_std(shape, spec)).bfloat16().cpu()

    export_weights(shape, drawn, folder, tokenizer.token_ids, torch.bfloat16)
    marker.write_text(shape.model_dump_json())
    torch.cuda.empty_cache()
