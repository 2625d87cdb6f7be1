"""Read pairs of question and answer, from JSON lines, a JSON array or a CSV table."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from forerun.data.conversations import field_of, json_values, messages_in
from forerun.data.formats import format_of
from forerun.data.readers import read_file
from forerun.data.records import Broken, Document
from forerun.data.sources import SourceFile
from forerun.job.data_spec import DataSpec
from forerun.job.errors import InputError

MAX_QUESTIONS = 1_000_000
_FIELDS = ("question", "answer")
_EXPECTED = 'Each record needs a "question" and an "answer".'


class Question(NamedTuple):
    text: str
    answer: str


def read_questions(path: Path, spec: DataSpec) -> list[Question]:
    if not path.is_file():
        raise InputError(f"--questions {path} is no file.")
    file, questions = SourceFile(path.name, str(path), path.stat().st_size), []
    for place, cells in (_rows if format_of(path.name).kind in ("csv", "tsv") else _records)(file, spec):
        if isinstance(cells, Broken):
            raise InputError(f"{path}, {cells.problem}. {cells.fix}. {_EXPECTED}")
        for field, cell in zip(_FIELDS, cells, strict=True):
            if isinstance(cell, list | dict) or cell is None or not str(cell).strip():
                raise InputError(f"{path}, {place}: no {field}. {_EXPECTED}")
            if str(cell) != str(cell).encode(errors="replace").decode():
                raise InputError(f"{path}, {place}: the {field} is not UTF-8 text. Save the file as UTF-8.")
        questions.append(Question(*(str(cell).strip() for cell in cells)))
        if len(questions) > MAX_QUESTIONS:
            raise InputError(f"{path} has over {MAX_QUESTIONS:,} questions. Split it.")
    if not questions:
        raise InputError(f"{path} holds no question.")
    return questions


def _rows(file: SourceFile, spec: DataSpec) -> Iterator[tuple[str, list[Any] | Broken]]:
    """Each column is read as a source's text is."""
    columns = (read_file(file, spec.model_copy(update={"text_field": field, "skip_broken": True})) for field in _FIELDS)
    try:
        for cells in zip(*columns, strict=True):
            broken = next((cell for cell in cells if isinstance(cell, Broken)), None)
            yield (
                f"line {cells[0].line}",
                broken or [cell.utf8.decode() for cell in cells if isinstance(cell, Document)],
            )
    except InputError as error:  # whose last sentence is advice for sources
        raise InputError(f"{str(error).rpartition('. ')[0] or error}. {_EXPECTED}") from None


def _records(file: SourceFile, spec: DataSpec) -> Iterator[tuple[str, list[Any] | Broken]]:
    """A conversation of one exchange serves too."""
    for place, record in json_values(file, spec, may_be_array=True):
        match record, messages_in(record):
            case Broken(), _:
                yield place, record
            case _, [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]:
                yield place, [question, answer]
            case _:
                yield place, [field_of(record, field) for field in _FIELDS]
