"""The `--set` keys of the commands that read files for a trained model, and so have no job."""

from collections.abc import Sequence

from forerun.core.errors import InputError
from forerun.job.data_spec import DataSpec
from forerun.job.load import load_job
from forerun.workflow.commands import Paths, data_of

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
