"""The `--set` keys of the commands that read files for a trained model, and so have no job."""

import os
from collections.abc import Sequence
from pathlib import Path

from forerun.core.errors import InputError
from forerun.job.data_spec import DataSpec
from forerun.job.load import load_job
from forerun.workflow.commands import AnyPath, Paths, data_of

_RECORD_KEYS = (
    "format",
    "prompt_field",
    "completion_field",
    "conversation_field",
    "ignore_fields",
    "encoding",
    "quoted_cells",
    "skip_broken",
)
_TEXT_KEYS = (*_RECORD_KEYS, "text_field", "rejected_field", "exclude")


def build_reading_spec(
    text: Paths, overrides: Sequence[str], has_questions: bool = False, other_keys: Sequence[str] = ()
) -> DataSpec:
    """Return how to read `--text` and `--questions`. A key is refused unless it does that or is in `other_keys`."""
    keys = _TEXT_KEYS if text else _RECORD_KEYS if has_questions else ()
    usable = [f"data.{key}" for key in keys] + list(other_keys)
    sections = load_job(None, overrides).model_dump(exclude_unset=True)
    for section, values in sections.items():
        for key in [f"{section}.{name}" for name in values] if isinstance(values, dict) else [section]:
            if key not in usable:
                advice = f"It takes only {', '.join(usable)}." if usable else "It only says how to read --text."
                raise InputError(f"--set {key} has no effect on this command. {advice}")
    return data_of(text, overrides)


def prepare_jsonl_path(out: AnyPath, source: object) -> Path:
    """Check `--out` before any work is done, and make its folder. `source` is the input, which may be a file."""
    path = Path(out).expanduser()
    if path.suffix.lower() not in (".jsonl", ".ndjson") or path.is_dir():
        raise InputError(f"--out {out} must name a .jsonl file.")
    if isinstance(source, str | os.PathLike) and Path(source).resolve() == path.resolve():
        raise InputError(f"--out {out} is the input file. Choose another --out.")
    path.parent.mkdir(parents=True, exist_ok=True)
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"--out {out} is in a folder that cannot be written to. Choose another --out.")
    return path
