"""The job's `[data]` section."""

from pathlib import Path
from typing import Any

from forerun.job.hub import anchor_model_name
from forerun.job.section import Section

EXAMPLE_SOURCE = "example:stdlib"


class DataSpec(Section):
    sources: list[str] = []
    validation: list[str] = []
    text_field: str | None = None
    tokenizer: str | None = None


def anchor_data_paths(section: dict[str, Any], base: Path) -> dict[str, Any]:
    """The keys of a `[data]` table, not yet validated, with relative paths made to start at `base`."""
    anchored = dict(section)
    for key in ("sources", "validation"):
        names = [section[key]] if isinstance(section.get(key), str) else section.get(key)
        if isinstance(names, list):
            anchored[key] = [
                str(base / Path(name).expanduser()) if isinstance(name, str) and name != EXAMPLE_SOURCE else name
                for name in names
            ]
    if isinstance(section.get("tokenizer"), str):
        anchored["tokenizer"] = anchor_model_name(section["tokenizer"], base)
    return anchored
