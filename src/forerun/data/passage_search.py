"""Find which of some token sequences occur in a prepared dataset, in one pass over its shards.

Each sequence is looked up by the hash of one short n-gram, and then compared in full.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from forerun.data.chat.packing import TARGET_BIT
from forerun.data.folder import PreparedDataset
from forerun.data.token_stream import TokenStream, new_mapper

Tokens = NDArray[np.int64]

MAX_SEARCHED_TOKENS = 500_000_000
_CHUNK_TOKENS = 2**20
_MAX_GRAM_TOKENS = 6
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_FILTER_BITS = 22


def find_passages(
    prepared: PreparedDataset, passages: Sequence[Tokens], on_progress: Callable[[int, int], None] = lambda *_: None
) -> set[int]:
    """Return the indices of those that are among the dataset's first `MAX_SEARCHED_TOKENS` training tokens."""
    stream = TokenStream(prepared.shards, new_mapper())
    total = min(stream.tokens, MAX_SEARCHED_TOKENS)
    overlap = max(map(len, passages), default=0)

    def chunks() -> Iterator[Tokens]:
        for start in range(0, total, _CHUNK_TOKENS):
            on_progress(start, total)
            yield stream.read(start, _CHUNK_TOKENS + overlap) & ~TARGET_BIT

    return find_in_chunks(chunks(), passages) if passages else set()


def find_in_chunks(chunks: Iterator[Tokens], passages: Sequence[Tokens]) -> set[int]:
    width = min(_MAX_GRAM_TOKENS, *map(len, passages))
    by_hash = _choose_grams(passages, width)
    shift = np.uint64(64 - _FILTER_BITS)
    may_match = np.zeros(2**_FILTER_BITS, bool)
    may_match[np.array(list(by_hash), np.uint64) >> shift] = True
    found = set()
    for tokens in chunks:
        hashes = _gram_hashes(tokens, width)
        positions = np.flatnonzero(may_match[hashes >> shift])
        positions = positions[np.argsort(hashes[positions])]
        distinct, firsts = np.unique(hashes[positions], return_index=True)
        for gram_hash, own_positions in zip(distinct.tolist(), np.split(positions, firsts)[1:], strict=True):
            for index, offset in by_hash.get(gram_hash, ()):
                if index not in found and _starts_at_any(tokens, own_positions - offset, passages[index]):
                    found.add(index)
    return found


def _gram_hashes(tokens: Tokens, width: int) -> NDArray[np.uint64]:
    hashes = np.zeros(max(0, len(tokens) - width + 1), np.uint64)
    for offset in range(width):
        hashes += tokens[offset : offset + len(hashes)].view(np.uint64)
        hashes *= _MULTIPLIER
    return hashes


def _choose_grams(passages: Sequence[Tokens], width: int) -> dict[int, list[tuple[int, int]]]:
    """Each passage's index and offset, under its rarest n-gram. One that many share is likely to be boilerplate."""
    hashes = [_gram_hashes(passage, width).tolist() for passage in passages]
    counts = Counter(gram_hash for own in hashes for gram_hash in own)
    by_hash = defaultdict(list)
    for index, own in enumerate(hashes):
        rarest = min(own, key=counts.__getitem__)
        by_hash[rarest].append((index, own.index(rarest)))
    return by_hash


def _starts_at_any(tokens: Tokens, starts: NDArray[np.int64], passage: Tokens) -> bool:
    starts = starts[(starts >= 0) & (starts + len(passage) <= len(tokens))]
    for offset, token in enumerate(passage):
        starts = starts[tokens[starts + offset] == token]
        if not len(starts):
            return False
    return True
