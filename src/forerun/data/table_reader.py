"""CSV, TSV and Parquet. For the first two, the work is to find the header and the delimiter that a spreadsheet used."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import IO, Any, NamedTuple

from forerun.data.formats import MAX_DOCUMENT_CHARACTERS, too_long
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
from forerun.job.errors import InputError

_HEADER_SEARCH_LINES = 30
_ONE_COLUMN = "\x1f"  # a delimiter that text does not hold
_COLUMN_NAME = re.compile(r"[^\W\d][\w./()#%-]{0,30}:?( [\w/()#%-]{1,20}){0,2}")


class _Header(NamedTuple):
    line_index: int
    delimiter: str
    names: list[str]
    is_padded: bool  # a space follows each delimiter


def read_table(file: IO[str], shown: str, spec: DataSpec, *, delimiters: str) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT_CHARACTERS))
    lines = bounded_lines(file)
    head = list(islice(lines, _HEADER_SEARCH_LINES))
    if not any(line.strip() for line in head):
        head += _lines_until_text(lines)
    header = _find_header(head, delimiters, spec.text_field or "text")
    if header is None:
        for number, line in enumerate(head, 1):
            if first_undecodable(line) is not None:
                raise BadFileError(*undecodable(number, 0, spec.encoding)[:2])
        if any(line.strip() for line in head):
            raise InputError(
                f"{shown}, line 1: cannot tell which line is the header. Set data.text_field to the name of the "
                'column of text, or add a header that calls it "text".'
            )
        return
    rows = _rows(chain(head[header.line_index + 1 :], lines), header, spec)
    place = f"{shown}, line {header.line_index + 1}"
    is_named = any(same_name(name, spec.text_field or "text") for name in header.names)
    first_rows = [] if is_named else list(islice(rows, SAMPLED_RECORDS))
    sample = [dict(zip(header.names, row[1], strict=False)) for row in first_rows if not isinstance(row, Broken)]
    field = choose_field([name for name in header.names if name], sample, spec.text_field, place)
    column = header.names.index(field)
    for row in chain(first_rows, rows):
        yield row if isinstance(row, Broken) else _document(*row, column, header, spec)


def _lines_until_text(lines: Iterator[str]) -> list[str]:
    for blank_count, line in enumerate(lines):
        if line.strip():
            return ["\n"] * blank_count + [line, *islice(lines, _HEADER_SEARCH_LINES)]
    return []


def _readings(index: int, line: str, delimiters: str) -> list[_Header]:
    """The line as a header under each delimiter, the one with the most cells first."""
    readings = []
    for delimiter in delimiters:
        with suppress(csv.Error):
            cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip() for cell in cells]
            is_padded = len(names) > 1 and line.count(f"{delimiter} ") >= len(names) - 1
            readings.append(_Header(index, delimiter if len(names) > 1 else _ONE_COLUMN, names, is_padded))
    return sorted(readings, key=lambda reading: -len(reading.names))


def _find_header(lines: list[str], delimiters: str, wanted: str) -> _Header | None:
    """The first line that names the text column. Else the first full line, provided that it reads like names."""
    by_line = [readings for index, line in enumerate(lines) if (readings := _readings(index, line, delimiters))]
    for reading in chain.from_iterable(by_line):
        if any(same_name(name, wanted) for name in reading.names):
            return reading
    best, best_count = None, 0
    for reading, *_ in by_line:
        names = set(reading.names) - {""}
        are_names = all(map(_COLUMN_NAME.fullmatch, names))
        if len(names) > best_count:  # a title, or a row that groups the columns, has fewer
            if are_names or best is None:
                best, best_count = reading if are_names else None, len(names)
        elif names and best is not None and best_count > 1:
            return None if are_names and len(names) == best_count else best  # two such lines: either could be it
    return best


def _rows(lines: Iterable[str], header: _Header, spec: DataSpec) -> Iterator[tuple[int, list[str]] | Broken]:
    quoting: Any = csv.QUOTE_MINIMAL if spec.quoted_cells else csv.QUOTE_NONE
    reader = csv.reader(
        lines, delimiter=header.delimiter, quoting=quoting, skipinitialspace=header.is_padded, strict=True
    )
    while True:
        number = header.line_index + reader.line_num + 2
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise BadFileError(too_long(f"line {number}"), "Close the cell's quotation mark") from None
            fix = "Mend the row, or set data.quoted_cells = false if quotation marks are plain text in this file"
            last = header.line_index + reader.line_num + 1
            span = f"line {number}" if last <= number else f"line {number} to {last}"
            yield Broken(f"{span}: a quoted cell does not end properly", fix, number)
            continue
        stripped = [cell.strip() for cell in cells]
        if any(stripped) and stripped != header.names:  # files that were joined repeat their header
            yield number, cells


def _document(number: int, cells: list[str], column: int, header: _Header, spec: DataSpec) -> Record:
    if len(cells) <= column or any(cell.strip() for cell in cells[len(header.names) :]):
        problem = f"line {number}: {len(cells)} cells under a header of {len(header.names)}"
        fix = "Put quotation marks around text that holds the delimiter or a line break"
        return Broken(problem, fix, number, sum(map(len, cells)))
    text = cells[column]
    if (position := first_undecodable(text)) is not None:
        return undecodable(number + text.count("\n", 0, position), len(text), spec.encoding)
    return Document(text.encode(), number)


def read_parquet(file: IO[bytes], shown: str, spec: DataSpec) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        # Without a buffer, a whole column of a row group is read at once, and that can be gigabytes.
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        if table.metadata.num_rows == 0:
            return
        names = table.schema_arrow.names
        is_named = any(same_name(name, spec.text_field or "text") for name in names)
        sample = [] if is_named else next(table.iter_batches(SAMPLED_RECORDS, use_threads=False)).to_pylist()
        field = choose_field(names, sample, spec.text_field, shown)
        for batch in table.iter_batches(64, columns=[field], use_threads=False):
            column = batch.column(0)
            is_string = "string" in str(column.type) and not pyarrow.types.is_nested(column.type)
            if not is_string and str(column.type) not in ("binary", "large_binary", "null"):
                raise InputError(f"{shown}: column {field!r} holds {column.type}, not text. Set data.text_field.")
            for utf8 in column.cast(pyarrow.large_binary()).to_pylist():
                number += 1
                yield _parquet_document(utf8 or b"", number)
    except (pyarrow.ArrowException, OSError) as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise BadFileError(f"row {number + 1}: not readable as Parquet ({reason})", "Copy the file again") from None


def _parquet_document(utf8: bytes, number: int) -> Record:
    try:
        characters = len(utf8.decode())
    except UnicodeDecodeError:
        return Broken(f"row {number}: the bytes are not UTF-8", "Mend the row", number, len(utf8))
    if characters > MAX_DOCUMENT_CHARACTERS:
        return Broken(too_long(f"row {number}"), "Cut it into several", number, len(utf8))
    return Document(utf8, number)
