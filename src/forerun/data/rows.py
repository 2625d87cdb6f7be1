"""The endless order of training rows. A row is computed from its number, so resuming needs no state and no replay.

Text is one stream, END doc END doc ... END, cut every `seq_len` tokens. Nothing is thrown away to make documents fit;
the price is that a row may begin in the middle of one.
"""

from bisect import bisect_right
from collections.abc import Callable
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from forerun.data.folder import TOKENS
from forerun.data.prepared import Prepared
from forerun.job.errors import RunFailedError

IGNORED_TARGET = -100  # no token follows here
PROMPT_TARGET = -1  # one does, and is not learnt
_OPEN_SHARDS = 128  # each map holds a file descriptor
_FEISTEL_ROUNDS = 4
_SHARE_UNITS = 1 << 40


def permuted(position: int, count: int, key: int) -> int:
    """A keyed bijection on range(count): a Feistel network on the next even number of bits, repeated until in range."""
    half_bits = max((count - 1).bit_length() + 1, 4) // 2
    mask = (1 << half_bits) - 1
    while True:
        left, right = position >> half_bits, position & mask
        for step in range(_FEISTEL_ROUNDS):
            noise = xxhash.xxh3_64_intdigest((right << 2 | step).to_bytes(8, "little"), key)
            left, right = right, (left + noise) & mask
        position = left << half_bits | right
        if position < count:
            return position


def mapped(path: Path, dtype: str) -> NDArray[Any]:
    try:
        return np.asarray(np.memmap(path, dtype, mode="r"))  # the plain view slices several times faster
    except FileNotFoundError:
        raise RunFailedError(f"{path} is gone: the prepared text was moved or rebuilt during the run.") from None


class _Stream:
    """Shards end to end. They hold `doc END` for each document; the END before the first is implied."""

    def __init__(self, shards: list[dict[str, Any]], open_shard: Callable[[str], NDArray[Any]], seq_len: int) -> None:
        self._files = [shard["file"] for shard in shards]
        self._starts = [0, *accumulate(shard["tokens"] for shard in shards)]
        self._open_shard = open_shard
        self.row_count = -(-self._starts[-1] // seq_len)

    def copy_into(self, tokens: NDArray[np.int64], start: int) -> int:
        """Fill `tokens` from position `start` on, and say how many the stream had."""
        shard, filled = bisect_right(self._starts, start) - 1, 0
        while filled < len(tokens) and shard < len(self._files):
            offset = start + filled - self._starts[shard]
            piece = self._open_shard(self._files[shard])[offset : offset + len(tokens) - filled]
            tokens[filled : filled + len(piece)] = piece
            shard, filled = shard + 1, filled + len(piece)
        return filled


class RowOrder:
    def __init__(self, prepared: Prepared, seq_len: int, seed: int) -> None:
        self._seq_len, self._seed, self._end_id = seq_len, seed, prepared.tokenizer.end_id
        folder: Path = prepared.folder / TOKENS
        dtype, shards = prepared.manifest["token_dtype"], prepared.manifest["shards"]
        open_shard = lru_cache(_OPEN_SHARDS)(lambda name: mapped(folder / name, dtype))
        shares = prepared.shares or [1.0]
        by_stream: list[list[dict[str, Any]]] = [[] for _ in shares]
        for shard in shards:
            by_stream[shard["source"] if prepared.shares else 0].append(shard)
        self._streams = [_Stream(own, open_shard, seq_len) for own in by_stream]
        self._units = [max(round(share * _SHARE_UNITS), 1) for share in shares]
        self._total_units = sum(self._units)
        self.rows_per_epoch: int = sum(stream.row_count for stream in self._streams)

    def rows(self, first: int, count: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Inputs and targets, each [count, seq_len], of the rows from number `first` on."""
        tokens = np.full((count, self._seq_len + 1), self._end_id, np.int64)
        short_rows = []
        for slot in range(count):
            number, turn = self._stream_and_turn(int(first) + slot)
            stream = self._streams[number]
            epoch, position = divmod(turn, stream.row_count)
            key = xxhash.xxh3_64_intdigest(f"{self._seed} {number} {epoch}".encode())
            start = permuted(position, stream.row_count, key) * self._seq_len
            targets = stream.copy_into(tokens[slot], start - 1) - 1 if start else stream.copy_into(tokens[slot, 1:], 0)
            if targets < self._seq_len:
                short_rows.append((slot, targets))
        all_targets = tokens[:, 1:].copy()
        for slot, targets in short_rows:
            all_targets[slot, targets:] = IGNORED_TARGET
        return tokens[:, :-1].copy(), all_targets

    def _stream_and_turn(self, row: int) -> tuple[int, int]:
        """Whose row this is, and how many it has had before. Each stream takes its share of the rows still left."""
        remaining_units = self._total_units
        for number, units in enumerate(self._units[:-1]):
            taken = row * units // remaining_units
            if (row + 1) * units // remaining_units > taken:
                return number, taken
            row, remaining_units = row - taken, remaining_units - units
        return len(self._units) - 1, row
