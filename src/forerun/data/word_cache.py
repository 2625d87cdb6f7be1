"""Encode each distinct word once. This is several times faster than the library, with the same ids.

The library spends its time on finding words and tracking their offsets, not on merging. Where a tokenizer's rule for
words is one of those known here, text can be cut in places that no token spans, and the ids of the
pieces looked up. Any other tokenizer goes without.
"""

import json
import re
from array import array
from collections.abc import Callable
from itertools import chain

import numpy as np
from numpy.typing import NDArray

# Qwen2's rule, which llama.cpp also implements. Llama 3's differs only in taking up to three digits at once.
QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_WORDS = QWEN2_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")

# Unicode's White_Space, which is what \s means to the library. Python's \s also takes four control characters.
_SPACE = "\t-\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
# A token always ends where ASCII letters, or ASCII digits, meet another ASCII character, and before white space.
# What lies beyond ASCII is left to the library, whose Unicode tables may differ from Python's.
_GPT2_PIECE = f"[{_SPACE}]*+[^{_SPACE}A-Za-z0-9]*+(?:[A-Za-z]++|[0-9]++)?+(?:[^\x00-\x7f{_SPACE}][^{_SPACE}]*+)?+"
_QWEN2_PIECE = f"{_GPT2_PIECE}(?:[{_SPACE}]*[\r\n])?"  # here line breaks may belong to the token before them
_CAPACITY_BYTES = 60_000_000
_ENTRY_BYTES, _CHARACTER_BYTES = 130, 5  # roughly, in a dict of strings and their ids

Encoder = Callable[[list[str]], list[list[int]]]


class WordCache:
    def __init__(self, piece_pattern: str, added_words: list[str], encode: Encoder) -> None:
        self._piece, self._encode = re.compile(piece_pattern), encode
        self._added_word = re.compile("|".join(map(re.escape, added_words))) if added_words else None
        self._ids: dict[str, bytes] = {}
        self._cost = 0

    def encode(self, texts: list[str]) -> list[NDArray[np.uint32]]:
        if self._cost > _CAPACITY_BYTES:
            self._ids, self._cost = {}, 0
        known = self._ids  # another thread may start afresh meanwhile
        pieces = list(map(self._pieces, texts))
        new = list(set(chain.from_iterable(pieces)).difference(known))
        known.update(zip(new, (array("I", ids).tobytes() for ids in self._encode(new)), strict=True))
        self._cost += _ENTRY_BYTES * len(new) + _CHARACTER_BYTES * sum(map(len, new))
        return [np.frombuffer(b"".join(map(known.__getitem__, own)), np.uint32) for own in pieces]

    def _pieces(self, text: str) -> list[str]:
        """A word that was added to the vocabulary is matched before any rule applies, so its text is left whole."""
        return [text] if self._added_word and self._added_word.search(text) else self._piece.findall(text)


def word_cache_for(tokenizer_json: str, encode: Encoder) -> WordCache | None:
    content = json.loads(tokenizer_json)
    added_words = [token["content"] for token in content["added_tokens"] if not token["special"]]
    if content["normalizer"] not in (None, {"type": "NFC"}) or not all(map(str.isascii, added_words)):
        return None
    outer = content["pre_tokenizer"] or {}
    *steps, last = outer.get("pretokenizers") or [outer]
    if last.get("type") != "ByteLevel" or last["add_prefix_space"]:
        return None
    if last["use_regex"] and all(step["type"] == "Digits" for step in steps):
        return WordCache(_GPT2_PIECE, added_words, encode)
    known_splits = [
        [{"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": False}]
        for words in (QWEN2_WORDS, _LLAMA3_WORDS)
    ]
    return WordCache(_QWEN2_PIECE, added_words, encode) if not last["use_regex"] and steps in known_splits else None
