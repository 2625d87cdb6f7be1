"""The job's `[data]` section."""

import codecs
import glob
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from forerun.job.hub import anchor_model_name
from forerun.job.section import Count, Section
from forerun.job.urls import is_url, redact

EXAMPLE_SOURCE = "example:stdlib"

Names = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


def has_wildcard(name: str) -> bool:
    return any(character in name for character in "*?[")


class DataSpec(Section):
    model_config = ConfigDict(hide_input_in_errors=True)  # a source may hold a password

    sources: Names = Field(default=[])
    weights: list[Annotated[float, Field(gt=0)]] | None = None
    validation: Names = Field(default=[])
    exclude: Names = Field(default=[])
    format: Literal["text", "messages", "sharegpt", "alpaca", "prompt_completion", "preference"] | None = None
    text_field: str | list[str] | None = None
    prompt_field: Names = Field(default=[])
    completion_field: str | None = None
    ignore_fields: Names = Field(default=[])
    encoding: str = "utf-8"
    quoted_cells: bool = True
    skip_broken: bool = False
    filter: Literal["light", "web", "none"] = "light"
    dedup: Literal["near", "exact", "none"] = "near"
    mask_contacts: bool = False
    tokenizer: str | None = None
    workers: Annotated[Count, Field(le=1024)] | None = None
    scheduler: str | None = None

    @property
    def text_fields(self) -> list[str]:
        return [self.text_field] if isinstance(self.text_field, str) else self.text_field or []

    @field_validator("sources", "validation")
    @classmethod
    def _no_blank_name(cls, names: list[str]) -> list[str]:
        if not all(name.strip() for name in names):
            raise ValueError("an empty string names no file")
        return names

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            "a".encode(name)
        except LookupError:
            raise ValueError('expected a text encoding, such as "utf-8", "utf-16" or "cp1252"') from None
        return codecs.lookup(name).name

    @model_validator(mode="after")
    def _one_weight_a_source(self) -> Self:
        # A single source may be a folder prepared with these weights, which only `prepare` can tell.
        if self.weights is not None and len(self.sources) not in (1, len(self.weights)):
            raise ValueError(f"data.weights needs one number for each of the {len(self.sources)} data.sources")
        return self

    def without_secrets(self) -> Self:
        """A copy that is safe to store or show."""
        return self.model_copy(
            update={
                "sources": [redact(name) for name in self.sources],
                "validation": [redact(name) for name in self.validation],
                "scheduler": self.scheduler and redact(self.scheduler),
            }
        )


def _anchor_source(name: str, base: Path) -> str:
    if name == EXAMPLE_SOURCE or is_url(name) or not name.strip():
        return name
    path = Path(name).expanduser()
    if has_wildcard(name) and not (base / path).exists():
        return str(glob.escape(str(base)) / path)  # only what the user typed is a pattern
    return str(base / path)


def anchor_data_paths(section: dict[str, Any], base: Path) -> dict[str, Any]:
    """The keys of a `[data]` table, not yet validated, with relative paths made to start at `base`."""
    anchored = dict(section)
    for key in ("sources", "validation"):
        names = [section[key]] if isinstance(section.get(key), str) else section.get(key)
        if isinstance(names, list):
            anchored[key] = [_anchor_source(name, base) if isinstance(name, str) else name for name in names]
    if isinstance(section.get("tokenizer"), str):
        anchored["tokenizer"] = anchor_model_name(section["tokenizer"], base)
    return anchored
