"""A Hugging Face tokenizer, set up so that users' text is only ever text, and trained here if the job names none."""

import json
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers
import xxhash
from numpy.typing import NDArray
from tokenizers import decoders, models, pre_tokenizers, trainers

from forerun.data.word_cache import QWEN2_WORDS, WordCache, word_cache_for
from forerun.job.errors import InputError
from forerun.job.files import write_atomically
from forerun.job.hub import model_folder, read_json_object

END_TOKEN = "<|endoftext|>"
SMALLEST_VOCAB = 257  # every byte, and the end token
_USUAL_END_TOKENS = (END_TOKEN, "<|end_of_text|>", "</s>", "<eos>", "[EOS]")
_CARRIED_FILES = ("chat_template.jinja", "chat_template.json", "special_tokens_map.json")
# The library holds over 100 bytes for each character that it encodes, so long texts go through in pieces.
_PIECE_CHARACTERS = 20_000
_BATCH_CHARACTERS = 500_000
_SEAM_CONTEXT_CHARACTERS = 100
_AFTER_WORD = re.compile(r"(?<=\w)\W|(?<=\n)\S")


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer, config: dict[str, Any], carried_files: dict[str, str]) -> None:
        backend.no_truncation()
        backend.no_padding()
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None
        self._end_token = _token_text(config["eos_token"])
        self.end_id: int = backend.get_vocab()[self._end_token]
        start_token = _token_text(config.get("bos_token"))
        self.start_id: int | None = backend.token_to_id(start_token) if start_token else None
        self.vocab_size: int = max(backend.get_vocab().values()) + 1
        self._json: str = backend.to_str()
        self._backend, self._config, self._carried_files = backend, config, carried_files

    @classmethod
    def open(cls, name: str) -> Self:
        """From a Hugging Face folder, a tokenizer.json or a hub id."""
        path = Path(name)
        if not path.is_file():
            patterns = ["tokenizer.json", "tokenizer_config.json", "config.json", *_CARRIED_FILES]
            path = model_folder(name, patterns) / "tokenizer.json"
        if not path.is_file():
            raise InputError(f"{name} has no tokenizer.json. Set data.tokenizer to a folder or hub id that has one.")
        try:
            backend = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"{path} is not a tokenizer that the tokenizers library reads: {error}.") from error
        # The files beside it describe it only if it is the folder's own tokenizer.
        beside = {file.name: file for file in path.parent.iterdir()} if path.name == "tokenizer.json" else {}
        config, special, model = (
            read_json_object(beside[file]) if file in beside else {}
            for file in ("tokenizer_config.json", "special_tokens_map.json", "config.json")
        )
        for role in ("bos_token", "eos_token"):
            if not config.get(role) and (token := special.get(role) or _token_in_model_config(backend, model, role)):
                config[role] = token
        if not config.get("eos_token"):
            added = {token.content for token in backend.get_added_tokens_decoder().values()}
            usual = [token for token in _USUAL_END_TOKENS if backend.token_to_id(token) is not None]
            config["eos_token"] = max(usual, key=added.__contains__, default="")
        if backend.token_to_id(_token_text(config["eos_token"])) is None:
            raise InputError(f"{path} has no end token. Name one as eos_token in a tokenizer_config.json beside it.")
        if config.pop("auto_map", None) or not config.get("tokenizer_class"):
            config["tokenizer_class"] = "PreTrainedTokenizerFast"
        carried = {file: beside[file].read_text(encoding="utf-8") for file in _CARRIED_FILES if file in beside}
        return cls(backend, config, carried)

    @classmethod
    def train(cls, texts: Iterable[str], vocab: int) -> Self:
        """Lossless byte-level BPE. It has fewer than `vocab` tokens if the text runs out of pairs to merge."""
        backend = tokenizers.Tokenizer(models.BPE())
        split = pre_tokenizers.Split(tokenizers.Regex(QWEN2_WORDS), behavior="isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
        backend.decoder = decoders.ByteLevel()
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        trainer = trainers.BpeTrainer(
            vocab_size=vocab, special_tokens=[END_TOKEN], initial_alphabet=alphabet, show_progress=False
        )
        # The trainer's time grows with the square of a word's length, and DNA or base64 is one endless word.
        backend.train_from_iterator((piece for text in texts for piece in re.split(r"(\S{128})", text)), trainer)
        config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": END_TOKEN,
            "pad_token": END_TOKEN,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        return cls(backend, config, {})

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        config = json.dumps(self._config, indent=2, ensure_ascii=False)
        for name, text in {
            **self._carried_files,
            "tokenizer_config.json": config,
            "tokenizer.json": self._json,
        }.items():
            write_atomically(folder / name, text)

    @cached_property
    def chat_template(self) -> str | None:
        files = self._carried_files
        stored = json.loads(files["chat_template.json"]) if "chat_template.json" in files else self._config
        template = files.get("chat_template.jinja") or stored.get("chat_template")
        if isinstance(template, list):
            template = next((one["template"] for one in template if one["name"] == "default"), None)
        return template or None

    def with_chat_template(self, template: str) -> Self:
        return type(self)(self._backend, self._config, self._carried_files | {"chat_template.jinja": template})

    def named_tokens(self) -> dict[str, str]:
        """As a chat template knows them."""
        named = {key: _token_text(token) for key, token in self._config.items() if key.endswith("_token")}
        return {key: text for key, text in named.items() if text and not key.startswith("add_")}

    def special_tokens(self) -> dict[str, int]:
        added = self._backend.get_added_tokens_decoder().items()
        return {token.content: number for number, token in added if token.special} | {self._end_token: self.end_id}

    def encode_rendered(self, texts: list[str]) -> list[tokenizers.Encoding]:
        """Special tokens are recognised, and none is added."""
        return [self._backend.encode(text, add_special_tokens=False) for text in texts]

    @cached_property
    def fingerprint(self) -> str:
        """Of what decides a text's ids, leaving out what only differs between versions of the file's format."""
        content = json.loads(self._json)
        model = content["model"]
        merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model.get("merges", [])]
        options = [model.get(key) or None for key in ("type", "unk_token", "byte_fallback", "ignore_merges")]
        added = sorted((token["id"], token["content"]) for token in content["added_tokens"])
        parts = [model["vocab"], merges, options, added, content["normalizer"], content["pre_tokenizer"], self.end_id]
        return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())

    def encode_prompt(self, text: str) -> list[int]:
        """As AutoTokenizer does it: special tokens are recognised, and the tokenizer adds its start token if any."""
        return list(self._backend.encode(text).ids)

    def decode(self, ids: Iterable[int]) -> str:
        return str(self._backend.decode([int(token) for token in ids], skip_special_tokens=False))

    def encode_documents(self, texts: list[str]) -> list[NDArray[np.int64]]:
        """Ids with no special token: none is added, and one spelled out in the text stays text."""
        encoded: list[list[NDArray[np.int64]]] = [[] for _ in texts]
        for owners, pieces in self._batches(texts):
            all_ids = self._word_cache.encode(pieces) if self._word_cache else self._plain_batch(pieces)
            for owner, piece, own_ids in zip(owners, pieces, all_ids, strict=True):
                ids = np.array(own_ids, dtype=np.int64)
                encoded[owner].append(self._without_end_id(piece) if self.end_id in ids else ids)
        return [pieces[0] if len(pieces) == 1 else np.concatenate(pieces) for pieces in encoded]

    @cached_property
    def _plain(self) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_str(self._json)
        backend.encode_special_tokens = True  # meaning: as ordinary text
        return backend

    @cached_property
    def _word_cache(self) -> WordCache | None:
        return word_cache_for(self._json, self._plain_batch)

    def _plain_batch(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._plain.encode_batch_fast(texts, add_special_tokens=False)]

    def _plain_ids(self, text: str) -> list[int]:
        return list(self._plain.encode(text, add_special_tokens=False).ids)

    def _without_end_id(self, text: str) -> NDArray[np.int64]:
        """Some vocabularies hold the end token as an ordinary word. Cut in two, it cannot be matched."""
        first, rest = re.escape(self._end_token[:1]), re.escape(self._end_token[1:])
        ids = [token for part in re.split(f"(?<={first})(?={rest})", text) for token in self._plain_ids(part)]
        if self.end_id in ids:
            raise InputError(
                f"The tokenizer gives its end token {self._end_token!r} for ordinary text, so documents could not be "
                "told apart. Set data.tokenizer to another, or leave it unset to train one."
            )
        return np.array(ids, dtype=np.int64)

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
            whole, left_ids = self._plain_ids(left + right), self._plain_ids(left)
            if whole == left_ids + self._plain_ids(right):
                return cut, cut
            if right[0] == " " and whole == left_ids + self._plain_ids(right[1:]):  # it puts a space before each text
                return cut, cut + 1
        return None


def _token_text(token: Any) -> str:
    return str(token.get("content", "") if isinstance(token, dict) else token or "")


def _token_in_model_config(backend: tokenizers.Tokenizer, model_config: dict[str, Any], role: str) -> str | None:
    ids = model_config.get(f"{role}_id")
    first = ids[0] if isinstance(ids, list) and ids else ids
    return backend.id_to_token(first) if isinstance(first, int) and 0 <= first < 2**32 else None
