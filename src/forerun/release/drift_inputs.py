"""Read what a model is being given: documents, or a log of chat requests."""

import io
import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from forerun.data.formats import ARCHIVE_ERRORS, format_of, open_bytes
from forerun.data.json_reader import json_records
from forerun.data.readers import read_file
from forerun.data.records import SAMPLED_RECORDS, BadFileError, Broken, Document, same_name, undecodable
from forerun.data.sources import SourceFile, list_sources
from forerun.job.data_spec import DataSpec, redact
from forerun.job.errors import InputError

# Where gateways and batch files keep the request.
_WRAPPERS = ("request", "body", "request_body", "payload")
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")


class Input(NamedTuple):
    text: str
    place: str


def read_inputs(spec: DataSpec) -> Iterator[Input]:
    for source in list_sources(spec):
        for file in source.files:
            if _is_log(file, spec):
                found = _requests(file, spec)
            else:
                documents = (record for record in read_file(file, spec) if isinstance(record, Document))
                found = (Input(document.utf8.decode(), f"line {document.line}") for document in documents)
            yield from (Input(text, f"{file.name}, {place}") for text, place in found if text.strip())


def _field(record: Any, wanted: str) -> Any:
    fields = record.items() if isinstance(record, dict) else ()
    return next((value for name, value in fields if same_name(name, wanted)), None)


def _messages(record: Any, depth: int = 0) -> list[Any] | None:
    if isinstance(record, str) and depth:
        with suppress(ValueError, RecursionError):
            record = json.loads(record)
    if isinstance(messages := _field(record, "messages"), list):
        return messages
    inner = (_messages(_field(record, wrapper), depth + 1) for wrapper in _WRAPPERS if depth < 2)
    return next((messages for messages in inner if messages is not None), None)


def user_text(messages: list[Any]) -> str:
    """The last thing that the user said. Earlier turns were requests of their own, and system prompts never change."""
    for message in reversed(messages):
        role = str(_field(message, "role")).strip().lower()
        if role not in _ROLES:
            raise ValueError(f"a message has the role {role!r:.40}, and not one of {', '.join(_ROLES)}")
        if role == "user":
            content = _field(message, "content")
            if isinstance(content, dict):
                raise ValueError("a message's content is not text")
            parts = content if isinstance(content, list) else [content]
            texts = (_field(part, "text") if isinstance(part, dict) else part for part in parts)
            # A client can send half of a surrogate pair, and one such request must not stop the watch.
            return "\n".join(str(text) for text in texts if text is not None).encode(errors="replace").decode()
    return ""


def _records(file: SourceFile, spec: DataSpec) -> Iterator[tuple[str, Any]]:
    kind, compression = format_of(file.name)
    try:
        with open_bytes(file.location, compression) as stream:
            text = io.TextIOWrapper(stream, spec.encoding, errors="surrogateescape")
            for place, _, record in json_records(text, file.name, spec, may_be_array=kind == "json"):
                yield place, record
    except BadFileError as error:
        yield "", Broken(error.problem, error.fix, 0)
    except UnicodeError:
        yield "", undecodable(1, 0, spec.encoding)
    except ARCHIVE_ERRORS as error:
        yield "", Broken(f"the file is damaged or cut off ({error})", "Copy it again", 0)


def _is_log(file: SourceFile, spec: DataSpec) -> bool:
    """Whatever its name, since logs are called requests.log as often as requests.jsonl."""
    if format_of(file.name).kind in ("parquet", "csv", "tsv") or not same_name(
        spec.text_field or "messages", "messages"
    ):
        return False
    return any(_messages(record) is not None for _, record in islice(_records(file, spec), SAMPLED_RECORDS))


def _requests(file: SourceFile, spec: DataSpec) -> Iterator[Input]:
    for place, record in _records(file, spec):
        if not isinstance(record, Broken):
            try:
                if (messages := _messages(record)) is not None:
                    yield Input(user_text(messages), place)
                elif isinstance(prompt := _field(record, "prompt"), str):
                    yield Input(user_text([{"role": "user", "content": prompt}]), place)
                else:
                    raise ValueError('expected a request, as in {"messages": [{"role": "user", "content": "..."}]}')
                continue
            except ValueError as error:
                record = Broken(f"{place}: {error}", "Mend the line", 0)
        if not spec.skip_broken:
            raise InputError(
                f"{redact(file.location)}, {record.problem}. {record.fix}, or add --set data.skip_broken=true."
            )
