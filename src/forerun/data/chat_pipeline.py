"""`prepare` for conversations: read, drop copies, hold some out, render and tokenize. One process streams them."""

import json
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import xxhash

from forerun.data.accounting import notices
from forerun.data.chat import Chat, TemplateRefusalError
from forerun.data.chat_rows import LENGTHS, TARGET_BIT
from forerun.data.conversations import Conversation, is_learnt, plain_text
from forerun.data.folder import TOKENIZER, TOKENS, VALIDATION
from forerun.data.readers import read_file
from forerun.data.recipe import vocab_for
from forerun.data.records import Broken
from forerun.data.sources import Source
from forerun.data.split import MAX_VALIDATION_BYTES, VALIDATION_SHARE
from forerun.data.tokenizer import SMALLEST_VOCAB, Tokenizer
from forerun.data.workers import Progress
from forerun.job.data_spec import DataSpec, redact
from forerun.job.errors import InputError
from forerun.job.files import hash_file, whole_file

_MOST_SAMPLED_CONVERSATIONS = 50_000


class _Kept(NamedTuple):
    source: int
    file: str
    line: int
    size_bytes: int
    own_hash: int
    opening_hash: int  # of all up to the first answer, so that other answers to it fall on the same side


class _Tally:
    def __init__(self, sources: list[Source]) -> None:
        self._sources = sources
        self._counts, self._bytes = ([Counter[str]() for _ in sources] for _ in range(2))
        self.train_tokens = [0] * len(sources)

    def add(self, source: int, fate: str, size_bytes: int) -> None:
        self._counts[source][fate] += 1
        self._bytes[source][fate] += size_bytes

    def accounting(self) -> dict[str, Any]:
        by_source = [
            {
                "name": source.label,
                "role": "validation" if source.is_validation else "training",
                "files": len(source.files),
                "ignored_files": dict(source.ignored_suffixes),
                "train_tokens": self.train_tokens[number],
                **_funnel(self._counts[number], self._bytes[number]),
            }
            for number, source in enumerate(self._sources)
        ]
        return _funnel(sum(self._counts, Counter()), sum(self._bytes, Counter())) | {"sources": by_source}


def _funnel(counts: Counter[str], sizes: Counter[str]) -> dict[str, Any]:
    dropped = [fate for fate in counts if fate != "kept"]
    return {
        "documents_in": counts.total(),
        "documents_kept": counts["kept"],
        "dropped": {fate: counts[fate] for fate in dropped},
        "bytes_in": sizes.total(),
        "bytes_kept": sizes["kept"],
        "dropped_bytes": {fate: sizes[fate] for fate in dropped},
    }


def build_chat(
    spec: DataSpec,
    sources: list[Source],
    tokenizer: Tokenizer | None,
    vocab: int | None,
    work: Path,
    on_progress: Progress,
) -> dict[str, Any]:
    if spec.weights:
        raise InputError("data.weights cannot mix conversations. Leave it out: each is then seen once an epoch.")
    tally, spool = _Tally(sources), work / "conversations.jsonl"
    with spool.open("wb") as file:
        kept = list(_read(spec, sources, tally, file, on_progress))
    held = _hold_out(kept, sources)
    if not 0 < len(held) < len(kept):
        raise InputError(
            f"Only {len(kept):,} different conversation(s) have an assistant's turn after another message: too few "
            "to train on some and hold others out. Add more to data.sources."
        )
    trained_vocab = None
    if tokenizer is None:
        on_progress("train tokenizer", 0, None)
        default_vocab = vocab_for(sum(one.size_bytes for one in kept))
        bytes_only, stride = Chat(Tokenizer.train([], SMALLEST_VOCAB)), len(kept) // _MOST_SAMPLED_CONVERSATIONS + 1
        sample = islice((one for number, one in enumerate(_spooled(spool)) if number not in held), 0, None, stride)
        end = bytes_only.tokenizer.decode([bytes_only.tokenizer.end_id])
        texts = (piece for one in sample for text in bytes_only.texts(one) for piece in text.split(end))
        tokenizer = Tokenizer.train(texts, vocab or default_vocab)
        trained_vocab = {"asked": vocab or default_vocab, "reached": tokenizer.vocab_size, "default": default_vocab}
    chat = Chat(tokenizer)
    chat.tokenizer.save(work / TOKENIZER)
    manifest = _write(chat, spec, zip(kept, _spooled(spool), strict=True), held, tally, work, on_progress)
    return manifest | {"trained_vocab": trained_vocab}


def _read(
    spec: DataSpec, sources: list[Source], tally: _Tally, spool: IO[bytes], on_progress: Progress
) -> Iterator[_Kept]:
    """Only exact copies go: conversations from one pattern are alike by design."""
    first_sources: dict[int, int] = {}
    for number, source in enumerate(sources):
        for file in source.files:
            shown = redact(file.location)
            for record in read_file(file, spec, chat=True):
                if isinstance(record, Broken):
                    tally.add(number, "broken", record.size)
                    continue
                messages, digest = json.loads(record.utf8)["messages"], xxhash.xxh3_128_intdigest(record.utf8)
                turns = [at for at, one in enumerate(messages) if is_learnt(at, one)]
                earlier = first_sources.get(digest)
                if not turns:
                    tally.add(number, "no_assistant_turn", len(record.utf8))
                elif earlier is not None and sources[earlier].is_validation and not source.is_validation:
                    tally.add(number, "in_validation", len(record.utf8))
                elif earlier is not None and spec.dedup != "none":
                    tally.add(number, "exact_duplicate", len(record.utf8))
                else:
                    first_sources[digest] = number
                    spool.write(record.utf8 + b"\n")
                    opening = xxhash.xxh3_64_intdigest(json.dumps(messages[: turns[0]]).encode())
                    yield _Kept(number, shown, record.line, len(record.utf8), digest % 2**64, opening)
            on_progress("read", len(first_sources), None)


def _spooled(path: Path) -> Iterator[Conversation]:
    with path.open("rb") as file:
        yield from map(json.loads, file)


def _hold_out(kept: list[_Kept], sources: list[Source]) -> set[int]:
    if any(source.is_validation for source in sources):
        return {number for number, one in enumerate(kept) if sources[one.source].is_validation}
    by_opening: Counter[int] = Counter()
    for one in kept:
        by_opening[one.opening_hash] += one.size_bytes
    wanted_bytes, drawn = min(VALIDATION_SHARE * by_opening.total(), MAX_VALIDATION_BYTES), set()
    # An opening that many share, such as a greeting, says nothing of what follows. Those are drawn one by one.
    lots = [one.opening_hash if by_opening[one.opening_hash] <= wanted_bytes else one.own_hash for one in kept]
    last_lot = None
    for lot, number in sorted(zip(lots, range(len(kept)), strict=True)):
        if wanted_bytes <= 0 and lot != last_lot:
            break
        drawn.add(number)
        wanted_bytes, last_lot = wanted_bytes - kept[number].size_bytes, lot
    return drawn


def _write(
    chat: Chat,
    spec: DataSpec,
    conversations: Iterator[tuple[_Kept, Conversation]],
    held: set[int],
    tally: _Tally,
    work: Path,
    on_progress: Progress,
) -> dict[str, Any]:
    shard, lengths, held_out = work / TOKENS / f"{work.name[:8]}-chat.bin", [], []
    counts: Counter[str] = Counter()
    with whole_file(shard) as file:
        for number, (kept, conversation) in enumerate(conversations):
            try:
                sequences = chat.sequences(conversation)
            except TemplateRefusalError as error:
                if not spec.skip_broken:
                    raise InputError(
                        f"{kept.file}, line {kept.line}: {error}. Mend it, or set data.skip_broken = true."
                    ) from error
                tally.add(kept.source, "broken", kept.size_bytes)
                continue
            tally.add(kept.source, "kept", kept.size_bytes)
            role, tokens = "validation" if number in held else "train", sum(len(one.ids) for one in sequences)
            counts.update({f"{role}_documents": 1, f"{role}_bytes": kept.size_bytes})
            if number in held:
                counts["validation_tokens"] += tokens
                held_out.append(
                    json.dumps({"text": plain_text(conversation)} | conversation, ensure_ascii=False).encode()
                )
                continue
            tally.train_tokens[kept.source] += tokens
            for ids, is_target in sequences:
                file.write((ids | TARGET_BIT * is_target).astype("<u4").tobytes())
                lengths.append(len(ids))
                counts["assistant_tokens"] += int(is_target.sum())
            if number % 1000 == 0:
                on_progress("tokenize", number, None)
    if not (lengths and held_out):
        raise InputError("The chat template refuses so many conversations that none is left to train on or hold out.")
    with whole_file(work / TOKENS / LENGTHS) as file:
        file.write(np.array(lengths, "<u4").tobytes())
    with whole_file(work / VALIDATION) as file:
        file.writelines(line + b"\n" for line in sorted(held_out, key=xxhash.xxh3_64_intdigest))
    files, accounting = [work / VALIDATION, work / TOKENS / LENGTHS], tally.accounting() | counts
    return {
        "chat": True,
        "fingerprint": xxhash.xxh3_128_hexdigest(" ".join(map(hash_file, [shard, *files])).encode()),
        "tokenizer_fingerprint": chat.tokenizer.fingerprint,
        "vocab_size": chat.tokenizer.vocab_size,
        "token_dtype": "<u4",
        "shards": [{"file": shard.name, "source": 0, "tokens": sum(lengths)}],
        "file_bytes": {
            path.relative_to(work).as_posix(): path.stat().st_size for path in [*files, *(work / TOKENIZER).iterdir()]
        },
        "notices": notices(accounting),
        "accounting": accounting,
    }
