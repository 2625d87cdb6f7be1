"""A finished prepared folder, as training and reports see it. Nothing in it depends on where it lies."""

import json
from collections.abc import Iterator
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from forerun.data.folder import FORMAT_VERSION, MANIFEST, MARKER, TOKENIZER, TOKENS, VALIDATION, is_prepared
from forerun.data.tokenizer import Tokenizer
from forerun.job.data_spec import DataSpec, is_url
from forerun.job.errors import InputError
from forerun.job.hub import read_json_object

_AGAIN = "Prepare the text again."


class NewerFormatError(InputError):
    """The folder is whole, but of a format that this version does not know."""


class Prepared:
    def __init__(self, folder: Path, manifest: dict[str, Any]) -> None:
        self.folder = folder
        self.manifest = manifest
        self.fingerprint: str = manifest["fingerprint"]
        self.train_tokens: int = sum(shard["tokens"] for shard in manifest["shards"])
        self.training_sources: list[dict[str, Any]] = [
            source for source in manifest["accounting"]["sources"] if source["role"] == "training"
        ]
        self.is_chat: bool = manifest.get("chat", False)
        self.shares: list[float] | None = manifest["recipe"]["shares"]

    @classmethod
    def open(cls, folder: Path) -> Self:
        if not (folder / MANIFEST).is_file():
            raise InputError(f"{folder} holds no finished prepared text. Run forerun prepare to make or finish it.")
        manifest = read_json_object(folder / MANIFEST)
        version = manifest.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise NewerFormatError(f"{folder} has format {version}, from a newer Forerun. Upgrade to use it.")
        if version != FORMAT_VERSION:
            raise InputError(f"{folder} has format {version}, and this Forerun reads {FORMAT_VERSION}. {_AGAIN}")
        try:
            prepared = cls(folder.absolute(), manifest)
            token_bytes = np.dtype(manifest["token_dtype"]).itemsize
            sizes = {f"{TOKENS}/{shard['file']}": shard["tokens"] * token_bytes for shard in manifest["shards"]}
            sizes |= manifest["file_bytes"]
        except (KeyError, TypeError) as error:
            raise InputError(f"{folder / MANIFEST} is damaged: it lacks {error}. {_AGAIN}") from error
        for name, expected_bytes in sizes.items():
            if not (folder / name).is_file() or (folder / name).stat().st_size != expected_bytes:
                raise InputError(f"{folder / name} is missing or damaged: it had {expected_bytes:,} bytes. {_AGAIN}")
        return prepared

    @classmethod
    def named_by(cls, spec: DataSpec) -> Self | None:
        """The prepared folder that `spec.sources` names in place of text, if it does."""
        if len(spec.sources) != 1 or is_url(spec.sources[0]):
            return None
        folder = Path(spec.sources[0])
        return cls.open(folder) if is_prepared(folder) or (folder / MARKER).exists() else None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.open(str(self.folder / TOKENIZER))
        if tokenizer.fingerprint != self.manifest["tokenizer_fingerprint"]:
            raise InputError(f"{self.folder / TOKENIZER} is not the tokenizer that made these tokens. {_AGAIN}")
        return tokenizer

    def validation_records(self) -> Iterator[dict[str, Any]]:
        """The held-out documents, in the order of their hashes: any first few are a fair sample."""
        with (self.folder / VALIDATION).open("rb") as file:
            yield from map(json.loads, file)

    def validation_texts(self) -> Iterator[str]:
        return (record["text"] for record in self.validation_records())

    def notices(self) -> list[str]:
        return list(self.manifest["notices"])

    def epochs_by_source(self, tokens_trained: int) -> dict[str, float]:
        """How often each source has been seen after so many tokens."""
        shares = self.shares or [source["train_tokens"] / self.train_tokens for source in self.training_sources]
        return {
            source["name"]: tokens_trained * share / source["train_tokens"] if source["train_tokens"] else 0.0
            for source, share in zip(self.training_sources, shares, strict=True)
        }

    def summary(self) -> dict[str, Any]:
        accounting = self.manifest["accounting"]
        counts = {key: value for key, value in accounting.items() if key not in ("samples", "length_histogram")}
        return deepcopy(counts) | {
            "tokens": self.train_tokens + accounting["validation_tokens"],
            "train_tokens": self.train_tokens,
            "fingerprint": self.fingerprint,
            "tokenizer_fingerprint": self.manifest["tokenizer_fingerprint"],
            "vocab_size": self.manifest["vocab_size"],
            "epochs_by_source": self.epochs_by_source(self.train_tokens),
            "notices": self.notices(),
            "format_version": FORMAT_VERSION,
        }
