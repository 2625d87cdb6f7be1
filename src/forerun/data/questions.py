"""Read pairs of question and answer, from JSON lines, a JSON array or a CSV table."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from forerun.data.conversations import messages_in
from forerun.data.formats import ARCHIVE_ERRORS, format_of, open_bytes
from forerun.data.json_reader import json_records
from forerun.data.records import BadFileError, Broken, same_name
from forerun.job.data_spec import DataSpec
from forerun.job.errors import InputError
from forerun.job.sheets import read_sheet

MAX_QUESTIONS = 1_000_000
_FIELDS = ("question", "answer")


class Question(NamedTuple):
    text: str
    answer: str


def read_questions(path: Path, spec: DataSpec) -> list[Question]:
    questions = []
    for place, cells in _records(path, spec):
        for field, cell in zip(_FIELDS, cells, strict=True):
            if isinstance(cell, list | dict) or cell is None or not str(cell).strip():
                raise InputError(f'{path}, {place}: no {field}. Expected {{"question": "...", "answer": "..."}}.')
            if "\ufffd" in str(cell) or str(cell) != str(cell).encode(errors="replace").decode():
                raise InputError(f"{path}, {place}: the {field} is not UTF-8 text. Save the file as UTF-8.")
        questions.append(Question(*(str(cell).strip() for cell in cells)))
        if len(questions) > MAX_QUESTIONS:
            raise InputError(f"{path} has over {MAX_QUESTIONS:,} questions. Split it.")
    if not questions:
        raise InputError(f"{path} holds no question.")
    return questions


def _records(path: Path, spec: DataSpec) -> Iterator[tuple[str, list[Any]]]:
    kind, compression = format_of(path.name)
    if kind in ("csv", "tsv"):
        yield from (
            (f"line {row.line}", [row.cells.get(field) for field in _FIELDS]) for row in read_sheet(path, _FIELDS, ())
        )
        return
    try:
        with open_bytes(str(path), compression) as stream:
            for place, _, record in json_records(
                io.TextIOWrapper(stream, spec.encoding, "surrogateescape"), str(path), spec
            ):
                if isinstance(record, Broken):
                    raise BadFileError(record.problem, record.fix)
                yield place, _cells(record)
    except BadFileError as error:
        raise InputError(f"{path}, {error.problem}. {error.fix}.") from None
    except (UnicodeError, *ARCHIVE_ERRORS) as error:
        raise InputError(f"Cannot read {path}: {error}.") from None


def _cells(record: Any) -> list[Any]:
    """A conversation of one exchange serves too."""
    messages = messages_in(record)
    if isinstance(messages, list) and len(messages) == 2 and all(isinstance(one, dict) for one in messages):
        return [one.get("content") for one in messages]
    fields = record.items() if isinstance(record, dict) else ()
    return [next((value for name, value in fields if same_name(name, field)), None) for field in _FIELDS]
