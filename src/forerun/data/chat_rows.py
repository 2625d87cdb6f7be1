"""Rows of whole conversations, packed by best fit. One that is longer than a row is left out, and counted.

A conversation's last token has no target, which is what tells the trainer that the next one begins.
"""

from bisect import bisect_left, insort
from collections import defaultdict

import numpy as np
import xxhash
from numpy.typing import NDArray

from forerun.data.folder import TOKENS
from forerun.data.prepared import Prepared
from forerun.data.rows import IGNORED_TARGET, PROMPT_TARGET, RowOrder, mapped, permuted

LENGTHS = "lengths.bin"
TARGET_BIT = 1 << 31


def sequence_lengths(prepared: Prepared) -> NDArray[np.int64]:
    return np.fromfile(prepared.folder / TOKENS / LENGTHS, "<u4").astype(np.int64)


def pack(lengths: NDArray[np.int64], seq_len: int) -> list[list[int]]:
    """Longest first, each into the row with the least room that holds it."""
    rows: list[list[int]] = []
    rooms: list[int] = []
    rows_with_room: dict[int, list[list[int]]] = defaultdict(list)
    # Ties are broken by a fixed scramble, so that neighbours in a file do not share a row.
    scramble = np.arange(len(lengths), dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    order = np.lexsort((scramble, -lengths))
    for number, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        if length > seq_len:
            continue
        if (at := bisect_left(rooms, length)) == len(rooms):
            row, room = list[int](), seq_len
            rows.append(row)
        else:
            room, row = rooms[at], rows_with_room[rooms[at]].pop()
            if not rows_with_room[room]:
                del rooms[at]
        row.append(number)
        if not rows_with_room[room - length]:
            insort(rooms, room - length)
        rows_with_room[room - length].append(row)
    return rows


class ChatRows:
    def __init__(self, prepared: Prepared, seq_len: int, seed: int) -> None:
        self._seq_len, self._seed, lengths = seq_len, seed, sequence_lengths(prepared)
        self._tokens = mapped(prepared.folder / TOKENS / prepared.manifest["shards"][0]["file"], "<u4")
        self._starts, self._rows = np.concatenate(([0], np.cumsum(lengths))), pack(lengths, seq_len)

    def rows(self, first: int, count: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        inputs = np.zeros((count, self._seq_len), np.int64)
        targets = np.full((count, self._seq_len), IGNORED_TARGET, np.int64)
        for slot in range(count):
            epoch, position = divmod(first + slot, len(self._rows))
            key, column = xxhash.xxh3_64_intdigest(f"{self._seed} {epoch}".encode()), 0
            for number in self._rows[permuted(position, len(self._rows), key)]:
                stored = self._tokens[self._starts[number] : self._starts[number + 1]].astype(np.int64)
                ids, end = stored % TARGET_BIT, column + len(stored)
                inputs[slot, column:end] = ids
                targets[slot, column : end - 1] = np.where(stored >= TARGET_BIT, ids, PROMPT_TARGET)[1:]
                column = end
        return inputs, targets


def row_order(prepared: Prepared, seq_len: int, seed: int) -> RowOrder | ChatRows:
    return (ChatRows if prepared.is_chat else RowOrder)(prepared, seq_len, seed)
