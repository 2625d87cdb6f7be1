"""The data sampler. Each training sequence is computed from its index, so resuming needs no state and no replay.

Documents form one stream, cut every `seq_len` tokens. No token is discarded, but a sequence may start in the middle
of a document. Conversations and preference pairs stay whole, packed into separate sequences.
"""

import math

import numpy as np
import xxhash
from numpy.typing import NDArray

from forerun.core.errors import InputError
from forerun.data.chat.packing import ChatSequences
from forerun.data.folder import PreparedDataset
from forerun.data.token_stream import IGNORED_TARGET, TokenStream, new_mapper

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


class DataOrder:
    """Which item of which pool comes at each index. Each pool has its share of the indices, and its own epochs.

    With a `fraction`, epochs cover only that share of a pool: the items that a full epoch begins with.
    """

    def __init__(self, counts: list[int], shares: list[float], seeds: list[str], fraction: float) -> None:
        self._counts = counts
        self._used_counts = [math.ceil(fraction * count) for count in counts]
        self._seeds = seeds
        self._units = [max(round(share * _SHARE_UNITS), 1) for share in shares]

    def __getitem__(self, index: int) -> tuple[int, int]:
        pool, turn = self._locate(index)
        return pool, self._shuffled(pool, turn)

    def _shuffled(self, pool: int, turn: int) -> int:
        def key(epoch: int) -> int:
            return xxhash.xxh3_64_intdigest(f"{self._seeds[pool]} {epoch}".encode())

        count, used = self._counts[pool], self._used_counts[pool]
        epoch, position = divmod(turn, used)
        if used < count and epoch:
            epoch, position = 0, permuted(position, used, key(epoch))
        return permuted(position, count, key(epoch))

    def _locate(self, index: int) -> tuple[int, int]:
        """Return the pool, and how many turns it has had. Each pool takes its share of what remains."""
        remaining_units = sum(self._units)
        for number, units in enumerate(self._units[:-1]):
            taken = index * units // remaining_units
            if (index + 1) * units // remaining_units > taken:
                return number, taken
            index, remaining_units = index - taken, remaining_units - units
        return len(self._units) - 1, index


class _TextSequences:
    """Shards hold `doc END`, with the END before the first implied, or else `START doc END`."""

    def __init__(self, stream: TokenStream, seq_len: int, end_id: int, opening_id: int | None) -> None:
        self._stream, self._end_id, self._opening_id = stream, end_id, opening_id
        self.count = -(-stream.tokens // seq_len)

    def fill(self, index: int, inputs: NDArray[np.int64], targets: NDArray[np.int64]) -> None:
        start = index * len(inputs)
        tokens = self._stream.read(max(start - 1, 0), len(inputs) + bool(start))
        tokens = tokens if start else np.concatenate(([self._end_id], tokens))
        inputs[:] = self._end_id
        inputs[: len(tokens) - 1], targets[: len(tokens) - 1] = tokens[:-1], tokens[1:]
        if self._opening_id is not None:
            targets[(inputs == self._end_id) & (targets == self._opening_id)] = IGNORED_TARGET


class SequenceSampler:
    def __init__(
        self, prepared: PreparedDataset, seq_len: int, seed: int, fraction: float = 1.0, context: int | None = None
    ) -> None:
        """The model's `context` length limits each conversation of a preference pair, whose sequence may be longer."""
        self._seq_len, mapper, shares = seq_len, new_mapper(), prepared.shares or [1.0]
        # Each pool has its own epochs. A pool is one source if sources are weighted, and otherwise all of them.
        self._pools: list[list[_TextSequences | ChatSequences]] = []
        for source in range(len(shares)) if prepared.shares else [None]:
            shards = [shard for shard in prepared.shards if source in (None, shard.source)]
            text, chat = (TokenStream([one for one in shards if one.is_chat == kind], mapper) for kind in (False, True))
            self._pools.append([_TextSequences(text, seq_len, prepared.tokenizer.end_id, prepared.opening_id)])
            if chat.tokens:
                lengths = prepared.conversation_lengths(source)
                self._pools[-1].append(conversations := ChatSequences(chat, lengths, seq_len, context))
                if not conversations.count:
                    of_source = "" if source is None else f" of {prepared.training_sources[source]['name']}"
                    kind = "preference pair" if prepared.is_preference else "conversation"
                    if context and (shortest := lengths.max(axis=1).min()) > context:
                        raise InputError(
                            f"Every {kind}{of_source} is too long for the model's context length of {context:,}: the "
                            f"shortest needs {shortest:,} tokens. Raise model.context, or choose another model."
                        )
                    counted = " (the prompt twice and both replies)" * prepared.is_preference
                    raise InputError(
                        f"Every {kind}{of_source} is too long for train.seq_len = {seq_len:,}: the shortest has "
                        f"{lengths.sum(axis=1).min():,} tokens{counted}, and {kind}s are not truncated. Increase it."
                    )
        counts = [sum(sequences.count for sequences in pool) for pool in self._pools]
        is_unweighted_chat = prepared.is_chat and not prepared.shares
        seeds = [f"{seed}" if is_unweighted_chat else f"{seed} {number}" for number in range(len(shares))]
        self._order = DataOrder(counts, shares, seeds, fraction)
        self.sequences_per_epoch: int = sum(counts)

    def rows(self, first: int, count: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return inputs and targets, each [count, seq_len], for the sequences starting at index `first`."""
        inputs = np.zeros((count, self._seq_len), np.int64)
        targets = np.full((count, self._seq_len), IGNORED_TARGET, np.int64)
        for slot in range(count):
            pool, index = self._order[int(first) + slot]
            text, *chat = self._pools[pool]
            sequences, index = (text, index) if index < text.count else (chat[0], index - text.count)
            sequences.fill(index, inputs[slot], targets[slot])
        return inputs, targets

    def unshuffled_rows(self, first: int, count: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Like `rows`, in an order in which the first `sequences_per_epoch` cover every source once."""
        inputs = np.zeros((count, self._seq_len), np.int64)
        targets = np.full((count, self._seq_len), IGNORED_TARGET, np.int64)
        for sequences in (sequences for pool in self._pools for sequences in pool):
            for index in range(max(first, 0), min(first + count, sequences.count)):
                sequences.fill(index, inputs[index - first], targets[index - first])
            first -= sequences.count
        return inputs, targets
