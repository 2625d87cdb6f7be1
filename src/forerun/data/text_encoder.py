"""Text to token ids in bounded memory, with no special token: none is added, and one that is spelled out stays text."""

import re
from collections.abc import Iterator

import numpy as np
import tokenizers
from numpy.typing import NDArray

from forerun.data.word_cache import word_cache_for

# The library holds over 100 bytes for each character that it encodes, so long texts go through in pieces.
_PIECE_CHARACTERS = 20_000
_BATCH_CHARACTERS = 500_000
_SEAM_CONTEXT_CHARACTERS = 100
_AFTER_WORD = re.compile(r"(?<=\w)\W|(?<=\n)\S")


class TextEncoder:
    def __init__(self, tokenizer_json: str, caches_words: bool = True) -> None:
        self._backend = tokenizers.Tokenizer.from_str(tokenizer_json)
        self._backend.encode_special_tokens = True  # meaning: as ordinary text
        self._word_cache = word_cache_for(tokenizer_json, self._encode_batch) if caches_words else None

    def add_token(self, token: tokenizers.AddedToken) -> int:
        self._backend.add_tokens([token])
        return self._backend.token_to_id(token.content) or 0

    def encode(self, texts: list[str]) -> list[NDArray[np.int64]]:
        encoded: list[list[NDArray[np.int64]]] = [[] for _ in texts]
        for owners, pieces in self._batches(texts):
            all_ids = self._word_cache.encode(pieces) if self._word_cache else self._encode_batch(pieces)
            for owner, ids in zip(owners, all_ids, strict=True):
                encoded[owner].append(np.array(ids, dtype=np.int64))
        return [pieces[0] if len(pieces) == 1 else np.concatenate(pieces) for pieces in encoded]

    def _encode_batch(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def _ids(self, text: str) -> list[int]:
        return list(self._backend.encode(text, add_special_tokens=False).ids)

    def _batches(self, texts: list[str]) -> Iterator[tuple[list[int], list[str]]]:
        owners: list[int] = []
        pieces: list[str] = []
        characters = 0
        for owner, text in enumerate(texts):
            for piece in self._pieces(text):
                owners.append(owner)
                pieces.append(piece)
                characters += len(piece) + 20
                if characters >= _BATCH_CHARACTERS:
                    yield owners, pieces
                    owners, pieces, characters = [], [], 0
        yield owners, pieces

    def _pieces(self, text: str) -> Iterator[str]:
        """Pieces whose ids join to those of the whole, unless a million characters hold no place where they would."""
        start, target = 0, _PIECE_CHARACTERS
        while len(text) - target > _PIECE_CHARACTERS:
            seam = self._seam_near(text, target)
            if seam is None and target - start >= 1_000_000:
                seam = target, target
            if seam is not None:
                yield text[start : seam[0]]
                start = seam[1]
            target += _PIECE_CHARACTERS
        yield text[start:]

    def _seam_near(self, text: str, target: int) -> tuple[int, int] | None:
        """Where one piece may end and the next begin. Each place is tried out, since every tokenizer has its rules."""
        for match, _ in zip(_AFTER_WORD.finditer(text, target, target + 2000), range(8), strict=False):
            cut = match.start()
            left, right = text[cut - _SEAM_CONTEXT_CHARACTERS : cut], text[cut : cut + _SEAM_CONTEXT_CHARACTERS]
            whole, left_ids = self._ids(left + right), self._ids(left)
            if whole == left_ids + self._ids(right):
                return cut, cut
            if right[0] == " " and whole == left_ids + self._ids(right[1:]):  # it puts a space before each text
                return cut, cut + 1
        return None
