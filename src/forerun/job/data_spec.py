"""The job's `[data]` section."""

import codecs
import glob
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from forerun.job.hub import anchor_model_name
from forerun.job.section import Count, Section

EXAMPLE_SOURCE = "example:stdlib"

_URL = re.compile(r"[A-Za-z][\w+.:-]*://")
# Either user:password@, where an unescaped password may hold a slash (but is no port number), or token@.
_USER_INFO = re.compile(r"(?<=://)(?:[^/:\s]*:(?!\d+/|:)(?:(?!://)\S)*|[^/\s]*)@")
# Outside the web, a question mark with no key after it is a wildcard.
_QUERY = re.compile(r"(https?://[^\s?#]*(?=[?#])|://[^\s?]*(?=\?[\w-]+=))(\S*)", re.IGNORECASE)

Names = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


def is_url(name: str) -> bool:
    return _URL.match(name) is not None


def has_wildcard(name: str) -> bool:
    return any(character in name for character in "*?[")


def redact(url: str) -> str:
    """Without user, password and query. A signed URL has its secret in the query."""
    return _QUERY.sub(r"\1", _USER_INFO.sub("", url))


def redact_message(message: str, url: str) -> str:
    """A library's message about `url`, which may quote it whole or in pieces, without its secrets."""
    logins = [login.removesuffix("@") for login in _USER_INFO.findall(url)]
    secrets = [piece for login in logins for piece in re.split("[:/]", login) if len(piece) > 2]
    message = redact(message)
    for secret in [*logins, *(query for _, query in _QUERY.findall(url)), *secrets]:
        message = message.replace(secret, "***") if secret else message
    return message


class DataSpec(Section):
    model_config = ConfigDict(hide_input_in_errors=True)  # a source may hold a password

    sources: Names = Field(default=[])
    weights: list[Annotated[float, Field(gt=0)]] | None = None
    validation: Names = Field(default=[])
    exclude: Names = Field(default=[])
    text_field: str | None = None
    encoding: str = "utf-8"
    quoted_cells: bool = True
    skip_broken: bool = False
    filter: Literal["light", "web", "none"] = "light"
    dedup: Literal["near", "exact", "none"] = "near"
    mask_contacts: bool = False
    tokenizer: str | None = None
    workers: Count | None = None
    scheduler: str | None = None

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
