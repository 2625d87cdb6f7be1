"""Files to documents: the choice of reader, plain text, and what becomes of a broken record."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import IO

from forerun.data.conversations import (
    Conversation,
    messages_in,
    parquet_holds_conversations,
    read_conversations,
    read_parquet_conversations,
)
from forerun.data.formats import ARCHIVE_ERRORS, MAX_DOCUMENT_CHARACTERS, format_of, open_bytes, too_long
from forerun.data.json_reader import json_records, read_json
from forerun.data.records import (
    SAMPLED_RECORDS,
    BadFileError,
    Broken,
    Document,
    Record,
    first_undecodable,
    same_name,
    undecodable,
)
from forerun.data.sources import SourceFile, list_sources
from forerun.data.table_reader import read_parquet, read_table
from forerun.job.data_spec import DataSpec, redact
from forerun.job.errors import InputError

# A text file longer than any book is a collection. It is read in parts, so that all cores share the work.
WHOLE_FILE_CHARACTERS = 16_000_000
PART_CHARACTERS = 1_000_000

_CHAT_KINDS = ("json", "jsonl", "parquet")
_LEADING_BLANK_LINES = re.compile(r"\s*\n")


def read_texts(spec: DataSpec) -> Iterator[str]:
    """The documents of `spec.sources` as read, with no cleaning."""
    for source in list_sources(spec.model_copy(update={"validation": []})):
        for file in source.files:
            yield from (record.utf8.decode() for record in read_file(file, spec) if isinstance(record, Document))


def read_items(spec: DataSpec) -> Iterator[str | Conversation]:
    """As `read_texts`, but a file of conversations gives those."""
    for source in list_sources(spec.model_copy(update={"validation": []})):
        for file in source.files:
            chat = holds_conversations(file, spec)
            documents = (record.utf8 for record in read_file(file, spec, chat) if isinstance(record, Document))
            yield from (json.loads(utf8) if chat else utf8.decode() for utf8 in documents)


def holds_conversations(file: SourceFile, spec: DataSpec) -> bool:
    """By its first record, unless the job names another field."""
    kind, compression = format_of(file.name)
    if kind not in _CHAT_KINDS or not same_name(spec.text_field or "messages", "messages"):
        return False
    # Whatever is wrong with the file is reported when it is read in earnest.
    with (
        suppress(BadFileError, UnicodeError, *ARCHIVE_ERRORS),
        open_bytes(file.location, compression, seekable=kind == "parquet") as stream,
    ):
        if kind == "parquet":
            return parquet_holds_conversations(io.BytesIO(stream.read()) if compression else stream)
        text = io.TextIOWrapper(stream, spec.encoding, errors="surrogateescape")
        records = (value for _, _, value in json_records(text, "", spec, may_be_array=kind == "json"))
        whole = (record for record in islice(records, SAMPLED_RECORDS) if not isinstance(record, Broken))
        return isinstance(messages_in(next(whole, None)), list)
    return False


def read_file(file: SourceFile, spec: DataSpec, chat: bool = False) -> Iterator[Record]:
    """Broken records are yielded only under `data.skip_broken`; otherwise the first one stops the work."""
    shown = redact(file.location)
    for record in _records(file, shown, spec, chat):
        if isinstance(record, Broken) and not spec.skip_broken:
            skip = "set data.skip_broken = true to skip and count what is broken"
            raise InputError(f"{shown}, {record.problem}. {record.fix}, or {skip}.")
        yield record


def _records(file: SourceFile, shown: str, spec: DataSpec, chat: bool) -> Iterator[Record]:
    kind, compression = format_of(file.name)
    if chat and kind not in _CHAT_KINDS:
        raise InputError(
            f"{shown} is not JSON or Parquet, and the other sources are conversations. Add it to data.exclude."
        )
    line = 0
    try:
        if kind in ("unknown", "unnamed") and _starts_with_record(file, compression, spec):
            kind = "jsonl"
        with open_bytes(file.location, compression, seekable=kind == "parquet") as stream:
            if kind == "parquet":
                table = io.BytesIO(stream.read()) if compression else stream
                records = read_parquet_conversations(table, spec) if chat else read_parquet(table, shown, spec)
            else:
                text = io.TextIOWrapper(stream, spec.encoding, errors="surrogateescape")
                if kind in ("json", "jsonl"):
                    records = (read_conversations if chat else read_json)(
                        text, shown, spec, may_be_array=kind == "json"
                    )
                elif kind in ("csv", "tsv"):
                    records = read_table(text, shown, spec, delimiters=",;\t|" if kind == "csv" else "\t,;")
                else:
                    records = _read_text(text, spec)
            for record in records:
                line = record.line
                yield record
    except BadFileError as error:
        yield Broken(error.problem, error.fix, line + 1)
    except UnicodeError:
        yield undecodable(line + 1, 0, spec.encoding)
    except ARCHIVE_ERRORS as error:
        if compression is None:
            raise InputError(f"Cannot read {shown}: {error}.") from None
        problem = f"after line {line}: the {compression} archive is damaged or cut off ({error})"
        yield Broken(problem, "Copy the file again", line + 1)


def _starts_with_record(file: SourceFile, compression: str | None, spec: DataSpec) -> bool:
    """Shards are often named like part-0001.gz. Read as plain text, they would teach a model JSON."""
    with open_bytes(file.location, compression) as stream:
        start = io.TextIOWrapper(stream, spec.encoding, errors="replace").read(1 << 16)
    record = rf'\ufeff?\s*+\{{[^\n]*?"{re.escape(spec.text_field or "text")}" *:'
    return re.match(record, start, re.IGNORECASE) is not None


def _read_text(file: IO[str], spec: DataSpec) -> Iterator[Record]:
    # A small first read, because a read reserves all the memory that it asks for.
    text = file.read(1 << 16).removeprefix("\ufeff")
    if len(text) >= (1 << 16) - 1:
        text += file.read(WHOLE_FILE_CHARACTERS + 1 - len(text))
    parts = _parts(text, file) if len(text) > WHOLE_FILE_CHARACTERS else iter([text])
    line, part = 1, next(parts)
    if blank := _LEADING_BLANK_LINES.match(part):
        line, part = line + blank[0].count("\n"), part[blank.end() :]
    continues = False
    for following in parts:
        yield _text_document(part, line, continues, spec)
        line, part, continues = line + part.count("\n"), following, True
    last_line_end = part.find("\n", len(part.rstrip()))
    yield _text_document(part[: last_line_end + 1] if last_line_end >= 0 else part, line, continues, spec)


def _parts(text: str, file: IO[str]) -> Iterator[str]:
    """Parts that join to the whole, cut at a blank line if there is one near, else at a line's end or a space."""
    start, end, line = 0, PART_CHARACTERS, 1
    while True:
        if end >= len(text):
            text, end, start = text[start:] + file.read(max(end - start, PART_CHARACTERS)), end - start, 0
            if end >= len(text):
                yield text
                return
        found = (text.rfind(gap, (start + end) // 2, end) for gap in ("\n\n", "\n", " ", "。"))
        cut = next((position + 1 for position in found if position >= 0), None)
        if cut is not None:
            cut += text.startswith("\n", cut) and cut + 1 < len(text)
            yield text[start:cut]
            start, end, line = cut, cut + PART_CHARACTERS, line + text.count("\n", start, cut)
        elif end - start >= MAX_DOCUMENT_CHARACTERS:
            raise BadFileError(too_long(f"line {line}") + " with no break to cut it at", "Cut it into lines")
        else:
            end += end - start


def _text_document(text: str, line: int, continues: bool, spec: DataSpec) -> Record:
    if (position := first_undecodable(text)) is not None:
        return undecodable(line + text.count("\n", 0, position), len(text), spec.encoding)
    return Document(text.encode(), line, continues)
