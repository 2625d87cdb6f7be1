"""What the readers yield, and how they find the field of a record that holds its text."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

from forerun.data.formats import MAX_DOCUMENT_CHARACTERS, too_long
from forerun.job.errors import InputError

SAMPLED_RECORDS = 50
# Two words in a row, or a run of a script that has no spaces. Ids, dates, labels and URLs have neither.
_PROSE = re.compile(r"[^\W\d_]\W?\s+\W?[^\W\d_]|[^\x00-\x7f]{8}")


class Document(NamedTuple):
    utf8: bytes
    line: int  # where it starts in its file; in Parquet and in a JSON array, its row
    continues: bool = False  # a later part of a text file too long to be one document


class Broken(NamedTuple):
    problem: str  # after the file's name: "line 3: ..."
    fix: str
    line: int
    size: int = 0


Record = Document | Broken


class BadFileError(Exception):
    """Nothing more can be read from this file."""

    def __init__(self, problem: str, fix: str) -> None:
        self.problem, self.fix = problem, fix


def undecodable(line: int, size: int, encoding: str) -> Broken:
    fix = 'Set data.encoding to the encoding of the file, such as "cp1252" or "utf-16"'
    return Broken(f"line {line}: the bytes are not {encoding.upper()}", fix, line, size)


def first_undecodable(text: str) -> int | None:
    """Files are decoded with `surrogateescape`, so that bad bytes can be traced to their line."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            return error.start
    return None


def bounded_lines(file: IO[str]) -> Iterator[str]:
    """The lines of a file, without ever holding more of an endless one than the limit."""
    number = 0
    while line := file.readline(MAX_DOCUMENT_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_DOCUMENT_CHARACTERS:
            raise BadFileError(too_long(f"line {number}"), "Give each document a line of its own")
        yield line.removeprefix("\ufeff")  # on any line, since files get joined with cat


def same_name(name: str, wanted: str) -> bool:
    return name.strip().casefold() == wanted.strip().casefold()


def choose_field(names: Sequence[str], sample: Sequence[Mapping[str, Any]], wanted: str | None, place: str) -> str:
    """The field that the user named, else `text`, else the only one that holds prose. Never a guess among several."""
    named = [name for name in names if name == wanted] or [name for name in names if same_name(name, wanted or "text")]
    if len(named) == 1:
        return named[0]
    if len(named) > 1:
        raise InputError(f"{place}: {_listed(named)} could each be the text. Rename one, or set data.text_field.")
    if wanted is not None:
        raise InputError(f'{place} has no field "{wanted}", only {_listed(names)}. Correct data.text_field.')
    strings = {name: [record[name] for record in sample if isinstance(record.get(name), str)] for name in names}
    candidates = [name for name, values in strings.items() if any(_PROSE.search(value[:2000]) for value in values)]
    if len(candidates) == 1 or (len(names) == 1 and strings[names[0]]):
        return (candidates or names)[0]
    if candidates:
        raise InputError(f"{place}: {_listed(candidates)} could each be the text. Set data.text_field to one of them.")
    raise InputError(
        f"{place}: no field looks like text; it has {_listed(names)}. "
        "Set data.text_field, or leave the file out with data.exclude."
    )


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:12]) + ", ..." * (len(names) > 12) or "none"
