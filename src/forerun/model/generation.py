"""Generate token ids from a decoder, with a KV cache, by greedy decoding or top-p sampling."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

import torch
from torch import Tensor

from forerun.arch.layers import cache_bytes
from forerun.core.errors import InputError
from forerun.model.decoder import Decoder

_MAX_BATCH, _MAX_CACHE_BYTES = 128, 2**30


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 200
    temperature: float = 0.8  # 0 is greedy decoding
    top_p: float = 0.95
    seed: int = 0

    def __post_init__(self) -> None:
        if self.max_tokens < 1 or not self.temperature >= 0 or not 0 < self.top_p <= 1:
            raise InputError("--max-tokens must be at least 1, --temperature at least 0, and --top-p in (0, 1].")


def generate(
    decoder: Decoder,
    prompts: list[list[int]],
    sampling: Sampling,
    stop_ids: tuple[int, ...],
    vocab_size: int,
    on_progress: Callable[[int], None] = lambda _: None,
) -> list[list[int]]:
    """Return each prompt's new ids, all below `vocab_size`. Prompts are batched by length, so none is padded."""
    generator, shape = torch.Generator().manual_seed(sampling.seed % 2**64), decoder.shape
    by_length, new_ids = defaultdict(list), dict[int, list[int]]()
    for index, prompt in enumerate(prompts):
        by_length[len(prompt)].append(index)
    for length, indices in by_length.items():
        cached_tokens = min(shape.context, length + sampling.max_tokens)
        # The cache of a layer with a window holds every token too.
        sequence_bytes = cache_bytes(shape, cached_tokens, value_bytes=4, evicts=False)
        size = min(_MAX_BATCH, max(1, _MAX_CACHE_BYTES // sequence_bytes))
        for batch in (indices[first : first + size] for first in range(0, len(indices), size)):
            rows = _generate_batch(decoder, [prompts[i] for i in batch], sampling, stop_ids, vocab_size, generator)
            new_ids.update(zip(batch, rows, strict=True))
            on_progress(len(new_ids))
    return [new_ids[index] for index in range(len(prompts))]


@torch.no_grad()
def _generate_batch(
    decoder: Decoder,
    prompts: list[list[int]],
    sampling: Sampling,
    stop_ids: tuple[int, ...],
    vocab_size: int,
    generator: torch.Generator,
) -> list[list[int]]:
    """When the context is full, the cache is rebuilt from the most recent half of it."""
    ids_bt, cache = torch.tensor(prompts), None
    context, device, stops = decoder.shape.context, decoder.norm.weight.device, torch.tensor(stop_ids)
    ended_b = torch.zeros(len(prompts), dtype=torch.bool)
    for _ in range(sampling.max_tokens):
        inputs_bt = ids_bt[:, -1:]
        if cache is None or cache.length == context:
            inputs_bt = ids_bt[:, -context:] if cache is None else ids_bt[:, -max(1, context // 2) :]
            cache = decoder.new_cache(min(context, inputs_bt.shape[1] + sampling.max_tokens))
        logits_bv = decoder(inputs_bt.to(device), cache=cache, readout=partial(_last_logits, decoder)).value
        chosen_b = _next_tokens(logits_bv[:, :vocab_size].cpu(), sampling, generator)
        ids_bt = torch.cat((ids_bt, chosen_b[:, None]), dim=1)
        if (ended_b := ended_b | torch.isin(chosen_b, stops)).all():
            break
    return [list(takewhile(lambda token: token not in stop_ids, row)) for row in ids_bt[:, len(prompts[0]) :].tolist()]


def _last_logits(decoder: Decoder, hidden_btd: Tensor, weight_vd: Tensor) -> Tensor:
    return decoder.logits(hidden_btd[:, -1], weight_vd)


def _next_tokens(logits_bv: Tensor, sampling: Sampling, generator: torch.Generator) -> Tensor:
    if sampling.temperature == 0:
        return logits_bv.argmax(1)
    scaled = (logits_bv.double() - logits_bv.amax(1, keepdim=True)) / sampling.temperature
    probabilities, order = scaled.softmax(1).sort(descending=True)
    nucleus = probabilities * (probabilities.cumsum(1) - probabilities < sampling.top_p)
    return order.gather(1, torch.multinomial(nucleus, 1, generator=generator))[:, 0]
