"""Greedy decoding of a few prompts of different lengths, as one batch."""

from collections.abc import Callable, Collection, Sequence
from itertools import takewhile

import torch
from torch import Tensor

from forerun.model.decoder import Decoder


@torch.no_grad()
def generate_greedily(
    decoder: Decoder,
    prompts: Sequence[list[int]],
    max_tokens: int,
    stop_ids: Collection[int],
    vocab_size: int,
    should_continue: Callable[[int], bool] = lambda _: True,
) -> list[list[int]]:
    """Return each prompt's new ids, without its stop token. `should_continue` receives the number of tokens so far."""
    device, width = decoder.norm.weight.device, max(map(len, prompts))
    # Prompts are padded on the left. A token at position 0 starts a document, so no prompt attends to its padding.
    inputs_bt = torch.tensor([[0] * (width - len(ids)) + ids for ids in prompts], device=device)
    positions_bt = torch.tensor([[0] * (width - len(ids)) + list(range(len(ids))) for ids in prompts], device=device)
    cache = decoder.new_cache(width + max_tokens)
    rows: list[list[int]] = [[] for _ in prompts]
    head_vd = decoder.head_weight.to(decoder.compute_dtype)  # converted once, instead of for every token

    def last_logits(hidden_btd: Tensor, _weight: Tensor) -> Tensor:
        return decoder.logits(hidden_btd[:, -1], head_vd)

    for done in range(max_tokens):
        if all(any(token in stop_ids for token in row) for row in rows) or not should_continue(done):
            break
        logits_bv = decoder(inputs_bt, positions_bt, cache=cache, readout=last_logits).value
        inputs_bt, positions_bt = logits_bv[:, :vocab_size].argmax(1, keepdim=True), positions_bt[:, -1:] + 1
        for row, new in zip(rows, inputs_bt.tolist(), strict=True):
            row += new
    return [list(takewhile(lambda token: token not in stop_ids, row)) for row in rows]
