"""The job's `[data]` section."""

import codecs
import glob
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from forerun.core.urls import is_url
from forerun.job.section import Count, Section
from forerun.job.traits import DATA_RECIPE, DATA_RECIPE_IF_SET, MODEL_NAME, SECRET, PathTrait

EXAMPLE_SOURCE = "example:stdlib"

Names = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


def has_wildcard(name: str) -> bool:
    return any(character in name for character in "*?[")


def _anchor_source(name: str, base: Path) -> str:
    if name == EXAMPLE_SOURCE or is_url(name) or not name.strip():
        return name
    path = Path(name).expanduser()
    if has_wildcard(name) and not (base / path).exists():
        return str(glob.escape(str(base)) / path)  # only what the user typed is a pattern
    return str(base / path)


class DataSpec(Section):
    model_config = ConfigDict(hide_input_in_errors=True)  # a source may hold a password

    sources: Annotated[Names, PathTrait(_anchor_source), SECRET] = Field(default=[])
    weights: list[Annotated[float, Field(gt=0)]] | None = None
    validation: Annotated[Names, PathTrait(_anchor_source), SECRET] = Field(default=[])
    exclude: Names = Field(default=[])
    format: Annotated[
        Literal["text", "messages", "sharegpt", "alpaca", "prompt_completion", "preference"] | None, DATA_RECIPE_IF_SET
    ] = None
    text_field: Annotated[str | list[str] | None, DATA_RECIPE] = None
    prompt_field: Annotated[Names, DATA_RECIPE_IF_SET] = Field(default=[])
    completion_field: Annotated[str | None, DATA_RECIPE_IF_SET] = None
    rejected_field: Annotated[str | None, DATA_RECIPE_IF_SET] = None
    conversation_field: Annotated[str | None, DATA_RECIPE_IF_SET] = None
    ignore_fields: Annotated[Names, DATA_RECIPE_IF_SET] = Field(default=[])
    encoding: Annotated[str, DATA_RECIPE] = "utf-8"
    quoted_cells: Annotated[bool, DATA_RECIPE] = True
    skip_broken: Annotated[bool, DATA_RECIPE] = False
    filter: Annotated[Literal["light", "web", "none"], DATA_RECIPE] = "light"
    dedup: Annotated[Literal["near", "exact", "none"], DATA_RECIPE] = "near"
    mask_contacts: Annotated[bool, DATA_RECIPE] = False
    tokenizer: Annotated[str | None, MODEL_NAME] = None
    workers: Annotated[Count, Field(le=1024)] | None = None
    scheduler: Annotated[str | None, SECRET] = None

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
        if self.weights is not None and len(self.sources) not in (0, 1, len(self.weights)):
            raise ValueError(f"data.weights needs one number for each of the {len(self.sources)} data.sources")
        return self
