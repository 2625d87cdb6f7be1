"""Encode each distinct word once. On prose this is several times faster than the library, with the same ids.

The library spends its time on finding words and tracking their offsets, not on merging. Where a tokenizer's rule for
words is one of those known here, text can be cut at white space in places that no token spans, and the ids of the
pieces looked up. Any other tokenizer goes without.
"""

import json
import re
from array import array
from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Qwen2's rule, which llama.cpp also implements. Llama 3's differs only in taking up to three digits at once.
QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LLAMA3_WORDS = QWEN2_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")

# Unicode's White_Space, which is what \s means to the library. Python's \s also takes four control characters.
_BLANK = "\t\x0b\x0c \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
_SPACE = _BLANK + "\r\n"
# Under GPT-2's rule white space only ever begins a token. Under Qwen2's, line breaks may also end one.
_GPT2_PIECE = re.compile(f"[{_SPACE}]*+[^{_SPACE}]++|[{_SPACE}]++")
_QWEN2_PIECE = re.compile(f"[{_SPACE}]*+[^{_SPACE}]++(?:[{_SPACE}]*[\r\n])?|[{_SPACE}]++")
_CAPACITY_CHARACTERS = 4_000_000  # about 70 MB of memory

Encoder = Callable[[list[str]], list[list[int]]]


class WordCache:
    def __init__(self, piece: re.Pattern[str], encode: Encoder) -> None:
        self._piece, self._encode = piece, encode
        self._ids: dict[str, bytes] = {}
        self._characters = 0

    def encode(self, texts: list[str]) -> list[NDArray[np.uint32]]:
        if self._characters > _CAPACITY_CHARACTERS:
            self._ids, self._characters = {}, 0
        known = self._ids  # another thread may start afresh meanwhile
        pieces = list(map(self._piece.findall, texts))
        new = list(set(chain.from_iterable(pieces)).difference(known))
        known.update(zip(new, (array("I", ids).tobytes() for ids in self._encode(new)), strict=True))
        self._characters += sum(map(len, new))
        return [np.frombuffer(b"".join(map(known.__getitem__, own)), np.uint32) for own in pieces]


def word_cache_for(tokenizer_json: str, encode: Encoder) -> WordCache | None:
    content = json.loads(tokenizer_json)
    if content["normalizer"] not in (None, {"type": "NFC"}) or any(map(_spans_space, content["added_tokens"])):
        return None
    outer = content["pre_tokenizer"] or {}
    *steps, last = outer.get("pretokenizers") or [outer]
    if last.get("type") != "ByteLevel" or last["add_prefix_space"]:
        return None
    if last["use_regex"] and all(step["type"] == "Digits" for step in steps):
        return WordCache(_GPT2_PIECE, encode)
    known_splits = [
        [{"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated", "invert": False}]
        for words in (QWEN2_WORDS, _LLAMA3_WORDS)
    ]
    return WordCache(_QWEN2_PIECE, encode) if not last["use_regex"] and steps in known_splits else None


def _spans_space(token: dict[str, Any]) -> bool:
    return not token["special"] and (token["lstrip"] or token["rstrip"] or bool(re.search(r"\s", token["content"])))
