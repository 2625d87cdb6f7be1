"""Output files with a JSON line for each reply: the fields of the input record, and then what the model made of it."""

import json
import math
from collections.abc import Collection, Mapping
from typing import Any

# JSON allows these in a string, but Python's `splitlines` and some editors end a line at them.
_ESCAPED_LINE_ENDS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


def input_fields(record: Mapping[str, Any], added_names: Collection[str]) -> dict[str, Any]:
    """A field that has the name of an added one, such as a reference `completion`, is kept as `input_completion`."""
    fields = {}
    for name, value in record.items():
        kept_name = name
        while kept_name in added_names or (kept_name != name and kept_name in record):
            kept_name = f"input_{kept_name}"
        fields[kept_name] = _as_json_value(value)
    return fields


def _as_json_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _as_json_value(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json_value, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if value is None or isinstance(value, str | int | float) else str(value)


def encode_line(fields: Mapping[str, Any]) -> bytes:
    text = json.dumps(fields, ensure_ascii=False).translate(_ESCAPED_LINE_ENDS)
    return f"{text}\n".encode(errors="backslashreplace")  # half a surrogate pair becomes its JSON escape
