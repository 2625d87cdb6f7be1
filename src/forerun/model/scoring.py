"""Loss and bits per byte on whole documents: the one definition behind validation and `forerun eval`.

Each document follows an end token, and each of its tokens is scored once, in consecutive windows of the model's
full context. The end token after it is not scored, since it stands for no bytes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[Any]


@dataclass(frozen=True)
class Score:
    nats: float = 0.0
    tokens: int = 0
    text_bytes: int = 0
    documents: int = 0

    def __add__(self, other: "Score") -> "Score":
        return Score(*(ours + theirs for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def loss(self) -> float:
        return self.nats / self.tokens

    @property
    def bits_per_byte(self) -> float:
        return self.nats / math.log(2) / self.text_bytes


def scoring_batches(
    documents: Sequence[Tokens], end_id: int, context: int, batch_tokens: int
) -> Iterator[tuple[Tokens, Tokens]]:
    """Inputs and targets. Windows of like length share a batch, padded at the end, so that no mask is needed."""
    streams = (np.concatenate(([end_id], document)).astype(np.int64) for document in documents)
    windows = [
        stream[start : start + context + 1] for stream in streams for start in range(0, len(stream) - 1, context)
    ]
    windows.sort(key=len, reverse=True)
    first = 0
    while first < len(windows):
        length = len(windows[first]) - 1
        group = windows[first : first + max(1, batch_tokens // length)]
        inputs, targets = np.full((len(group), length), end_id), np.full((len(group), length), -100)
        for row, window in enumerate(group):
            inputs[row, : len(window) - 1], targets[row, : len(window) - 1] = window[:-1], window[1:]
        yield inputs, targets
        first += len(group)
