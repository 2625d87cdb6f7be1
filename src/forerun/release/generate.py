"""Continue a prompt, a token at a time, with a KV cache."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from forerun.job.errors import InputError
from forerun.model.attention import KVCache
from forerun.model.decoder import Decoder
from forerun.model.kernels.matmul import linear
from forerun.release.loading import LanguageModel


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 200
    temperature: float = 0.8  # 0 always takes the likeliest token
    top_p: float = 0.95
    seed: int = 0

    def __post_init__(self) -> None:
        if self.max_tokens < 1 or not self.temperature >= 0 or not 0 < self.top_p <= 1:
            raise InputError(
                "--max-tokens must be 1 or more, --temperature 0 or more, and --top-p above 0 and up to 1."
            )


def generate_text(model: LanguageModel, prompt: str, sampling: Sampling) -> str:
    """The continuation alone."""
    tokenizer = model.tokenizer
    prompt_ids = tokenizer.encode_prompt(prompt) or [tokenizer.end_id]
    new_ids = list(generate_tokens(model.decoder, prompt_ids, sampling, tokenizer.end_id, tokenizer.vocab_size))
    # Decoded together, since some tokenizers drop the space that starts a text.
    return tokenizer.decode(prompt_ids + new_ids).removeprefix(tokenizer.decode(prompt_ids))


@torch.no_grad()
def generate_tokens(
    decoder: Decoder, prompt_ids: list[int], sampling: Sampling, end_id: int, vocab: int
) -> Iterator[int]:
    """Past the model's context, it goes on from the newer half of the tokens."""
    context, device = decoder.shape.context, decoder.norm.weight.device
    generator = torch.Generator().manual_seed(sampling.seed % 2**64)
    ids, caches = list(prompt_ids), None
    for _ in range(sampling.max_tokens):
        unread = ids[-1:]
        if caches is None or caches[0].length == context:
            unread = ids[-context:] if caches is None else ids[-max(1, context // 2) :]
            caches = [KVCache(min(context, len(unread) + sampling.max_tokens)) for _ in decoder.layers]
        logits = decoder(torch.tensor([unread], device=device), caches=caches, readout=_last_logits).value
        ids.append(_choose(logits[:vocab].cpu(), sampling, generator))
        if ids[-1] == end_id:
            return
        yield ids[-1]


def _last_logits(hidden_1td: Tensor, weight_vd: Tensor) -> Tensor:
    return linear(hidden_1td[0, -1], weight_vd)


def _choose(logits_v: Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if sampling.temperature == 0:
        return int(logits_v.argmax())
    probabilities, order = (
        ((logits_v.double() - logits_v.max()) / sampling.temperature).softmax(0).sort(descending=True)
    )
    nucleus = probabilities[probabilities.cumsum(0) - probabilities < sampling.top_p]
    return int(order[torch.multinomial(nucleus, 1, generator=generator)])
