"""JSON lines, and .json files, which hold either JSON lines or one array of records."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import IO, Any

from forerun.data.formats import MAX_DOCUMENT_CHARACTERS
from forerun.data.records import (
    SAMPLED_RECORDS,
    BadFileError,
    Broken,
    Document,
    Record,
    bounded_lines,
    choose_field,
    first_undecodable,
    same_name,
    undecodable,
)
from forerun.job.data_spec import DataSpec

# Line number, size, and the parsed value or what is wrong with it.
_Parsed = tuple[int, int, Any]
_MEND = "Mend the line"


def read_json(file: IO[str], shown: str, spec: DataSpec, *, may_be_array: bool) -> Iterator[Record]:
    unit, parsed = _parsed(file, spec, may_be_array)
    return _documents(parsed, shown, unit, spec)


def json_records(
    file: IO[str], shown: str, spec: DataSpec, *, may_be_array: bool = True
) -> Iterator[tuple[str, int, Any]]:
    """Each record's place (as "line 3"), its number, and its value or else what is `Broken` about it."""
    unit, parsed = _parsed(file, spec, may_be_array)
    return ((f"{unit} {number}", number, value) for number, _, value in parsed)


def _parsed(file: IO[str], spec: DataSpec, may_be_array: bool) -> tuple[str, Iterator[_Parsed]]:
    lines = ((number, line) for number, line in enumerate(bounded_lines(file), 1) if line.strip())
    head = list(islice(lines, 1))
    opening = head[0][1].strip() if head else ""
    if opening == "[" or (may_be_array and (opening == "{" or opening.startswith("["))):
        return "record", _whole_value(*head[0], file, spec)
    return "line", ((number, len(line), _parse(line, number, spec)) for number, line in chain(head, lines))


def _parse(text: str, first_line: int, spec: DataSpec) -> Any:
    if (position := first_undecodable(text)) is not None:
        return undecodable(first_line + text.count("\n", 0, position), len(text), spec.encoding)
    try:
        return json.loads(text.rstrip(), strict=False)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        return Broken(f"line {line}: not valid JSON ({error.msg}: column {error.colno})", _MEND, line, len(text))
    except (ValueError, RecursionError):
        return Broken(f"line {first_line}: JSON too deep or a number too long to read", _MEND, first_line, len(text))


def _whole_value(number: int, first_line: str, file: IO[str], spec: DataSpec) -> Iterator[_Parsed]:
    text = first_line + file.read(MAX_DOCUMENT_CHARACTERS)
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        problem = f"line {number}: one JSON value is over the limit of {MAX_DOCUMENT_CHARACTERS:,} characters"
        raise BadFileError(problem, "Save it as JSON lines, one record a line")
    value = _parse(text, number, spec)
    return ((row, 0, record) for row, record in enumerate(value if isinstance(value, list) else [value], 1))


def _documents(parsed: Iterable[_Parsed], shown: str, unit: str, spec: DataSpec) -> Iterator[Record]:
    parsed = iter(parsed)
    field = None
    while group := _next_group(parsed):
        records = [(number, value) for number, _, value in group if isinstance(value, dict)]
        if field is None and records:
            if not spec.skip_broken:  # a broken line is the better thing to report, and it ends the reading
                yield from (value for _, _, value in group if isinstance(value, Broken))
            names = list(dict.fromkeys(name for _, record in records for name in record))
            # Records that spell the name differently are one field; one record with both spellings is not.
            wanted = spec.text_field or "text"
            spellings = ([name for name in record if same_name(name, wanted)] for _, record in records)
            place = f"{shown}, {unit} {records[0][0]}"
            field = choose_field(next(filter(None, spellings), names), [r for _, r in records], spec.text_field, place)
        for number, size, value in group:
            yield (
                value if isinstance(value, Broken) else _document(value, field or "", f"{unit} {number}", number, size)
            )


def _next_group(parsed: Iterator[_Parsed]) -> list[_Parsed]:
    """A sample's worth of records, or fewer if they are long."""
    group, total_size = [], 0
    for item in islice(parsed, SAMPLED_RECORDS):
        group.append(item)
        total_size += item[1]
        if total_size > 1_000_000:
            break
    return group


def _document(value: Any, field: str, place: str, number: int, size: int) -> Record:
    if isinstance(value, dict):
        name = field if field in value else next((name for name in value if same_name(name, field)), None)
        if name is None:
            return Broken(f"{place}: no field {field!r}", "Add it or set data.text_field", number, size)
        value = "" if value[name] is None else value[name]
        if not isinstance(value, str):
            problem = f"{place}: {field!r} holds a {type(value).__name__}, not a string"
            return Broken(problem, "Mend it or set data.text_field", number, size)
    elif not isinstance(value, str):
        return Broken(f'{place}: expected an object such as {{"text": "..."}}', _MEND, number, size)
    try:
        return Document(value.encode(), number)
    except UnicodeEncodeError:
        return Broken(f"{place}: the text holds half of a \\u surrogate pair", _MEND, number, size)
