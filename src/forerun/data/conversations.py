"""Read conversations: JSON or Parquet records with `messages`, as chat APIs have them."""

import io
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import IO, Any, Literal

from forerun.data.formats import ARCHIVE_ERRORS, format_of, open_bytes
from forerun.data.json_reader import json_records
from forerun.data.masking import mask_contacts
from forerun.data.records import BadFileError, Broken, Document, Record, same_name, undecodable
from forerun.data.sources import SourceFile
from forerun.job.data_spec import DataSpec

# `messages`, and perhaps `tools`.
Conversation = dict[str, Any]

MAX_MESSAGES = 2000  # each turn is rendered with all before it
_ROLES = ("system", "developer", "user", "assistant", "tool")
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_PASSED_ON = ("name", "tool_call_id")


def field_of(record: Any, wanted: str) -> Any:
    fields = record.items() if isinstance(record, dict) else ()
    return next((value for name, value in fields if same_name(name, wanted)), None)


def messages_in(record: Any) -> Any:
    return field_of(record, "messages")


def json_values(file: SourceFile, spec: DataSpec, *, may_be_array: bool) -> Iterator[tuple[str, Any]]:
    """Each record's place, and its value or else what is `Broken` about it or about the file."""
    try:
        with open_bytes(file.location, format_of(file.name).compression) as stream:
            text = io.TextIOWrapper(stream, spec.encoding, errors="surrogateescape")
            for place, _, record in json_records(text, file.name, spec, may_be_array=may_be_array):
                yield place, record
    except BadFileError as error:
        yield "", Broken(error.problem, error.fix, 0)
    except UnicodeError:
        yield "", undecodable(1, 0, spec.encoding)
    except ARCHIVE_ERRORS as error:
        yield "", Broken(f"the file is damaged or cut off ({error})", "Copy it again", 0)


def read_conversations(file: IO[str], shown: str, spec: DataSpec, *, may_be_array: bool) -> Iterator[Record]:
    """Each as JSON in one fixed form, so that equal conversations have equal bytes."""
    return _documents(json_records(file, shown, spec, may_be_array=may_be_array), spec)


def parquet_holds_conversations(file: IO[bytes]) -> bool:
    import pyarrow.parquet

    with suppress(pyarrow.ArrowException):
        schema = pyarrow.parquet.ParquetFile(file).schema_arrow
        return any(same_name(field.name, "messages") and pyarrow.types.is_nested(field.type) for field in schema)
    return False


def read_parquet_conversations(file: IO[bytes], spec: DataSpec) -> Iterator[Record]:
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        rows = (row for batch in table.iter_batches(64) for row in batch.to_pylist())
        yield from _documents(((f"row {number}", number, row) for number, row in enumerate(rows, 1)), spec)
    except pyarrow.ArrowException as error:
        raise BadFileError(f"the Parquet file cannot be read ({error})", "Copy the file again") from None


def _documents(records: Iterable[tuple[str, int, Any]], spec: DataSpec) -> Iterator[Record]:
    for place, number, record in records:
        if isinstance(record, Broken):
            yield record
            continue
        try:
            conversation = _conversation(record, spec.mask_contacts)
            yield Document(json.dumps(conversation, ensure_ascii=False).encode(), number)
        except UnicodeEncodeError:
            yield Broken(f"{place}: the text holds half of a \\u surrogate pair", "Mend the line", number)
        except (ValueError, TypeError) as error:
            yield Broken(f"{place}: {error}", "Mend the line", number)


def _conversation(record: Any, masked: bool) -> Conversation:
    messages = messages_in(record)
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise ValueError('expected {"messages": [{"role": "user", "content": "..."}, ...]}')
    if len(messages) > MAX_MESSAGES:
        raise ValueError(f"a conversation has over {MAX_MESSAGES:,} messages")
    return {"messages": [_message(message, masked) for message in messages]} | (
        {"tools": record["tools"]} if record.get("tools") else {}
    )


def _message(given: dict[str, Any], masked: bool) -> dict[str, Any]:
    role = str(given.get("role")).strip().lower().replace("function", "tool")
    if role not in _ROLES:
        raise ValueError(f"a message has the role {given.get('role')!r:.40}, and not one of {', '.join(_ROLES)}")
    calls = given.get("tool_calls") or (
        given.get("function_call") and [{"type": "function", "function": given["function_call"]}]
    )
    if "content" not in given and not calls:
        raise ValueError("a message has no content")
    texts = {"content": _text(given.get("content"))}
    if reasoning := next(filter(None, map(given.get, _REASONING_FIELDS)), None):
        texts["reasoning_content"] = _text(reasoning)
    message: dict[str, Any] = {"role": role} | {
        key: mask_contacts(text) if masked else text for key, text in texts.items()
    }
    if calls:
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if given.get("weight") == 0:
        message["weight"] = 0
    return message | {key: given[key] for key in _PASSED_ON if given.get(key)}


def _text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if type(content) in (int, float):
        return json.dumps(content)
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        return "".join(part["text"] for part in content)
    raise ValueError("a message's content is not text")


def _call(call: Any) -> Any:
    """APIs give a call's arguments as a string of JSON, and templates expect the value."""
    function = call.get("function") if isinstance(call, dict) else None
    if isinstance(function, dict) and isinstance(function.get("arguments"), str):
        return call | {"function": function | {"arguments": json.loads(function["arguments"] or "{}")}}
    return call


def is_learnt(index: int, message: dict[str, Any]) -> bool:
    return index > 0 and message["role"] == "assistant" and message.get("weight") != 0


def plain_text(conversation: Conversation, role: Literal["assistant"] | None = None) -> str:
    """What was said by all, or in those of the assistant's turns that carry a loss."""
    messages = (one for index, one in enumerate(conversation["messages"]) if role is None or is_learnt(index, one))
    return "\n".join(text for one in messages for text in (one.get("reasoning_content"), one["content"]) if text)
