"""The job's `[diloco]` section."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, field_validator

from forerun.job.section import Count, Section, Time
from forerun.job.urls import is_url, redact

Compression = Literal["none", "int8", "int4"]
# `--set diloco.worker=2` arrives as a number.
_Name = Annotated[str, BeforeValidator(lambda name: str(name) if type(name) is int else name)]


class DilocoSpec(Section):
    model_config = ConfigDict(hide_input_in_errors=True)  # a store's URL may hold a password

    store: str | None = None
    worker: Annotated[_Name, Field(min_length=1, max_length=100)] | None = None
    workers: Annotated[Count, Field(le=1000)] = 1
    inner_steps: Count | None = None
    fragments: Annotated[Count, Field(le=256)] = 1
    deadline: Time = "10 min"
    patience: Time = "30 min"
    compression: Compression = "int8"
    outer_lr: Annotated[float, Field(gt=0, le=10)] = 1.0
    outer_momentum: Annotated[float, Field(ge=0, lt=1)] = 0.3
    snapshot_every: Count | None = None

    @field_validator("store")
    @classmethod
    def _folder_or_s3(cls, store: str | None) -> str | None:
        if store and is_url(store):
            if redact(store) != store or "@" in store.split("/")[2]:
                raise ValueError("keep keys out of the URL: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY instead")
            if not store.startswith("s3://") or not store.split("/")[2]:
                raise ValueError("expected a folder, or s3://bucket/prefix. AWS_ENDPOINT_URL names another server")
        return store


class Diloco(DilocoSpec):
    """With every choice made."""

    store: str
    worker: str
    inner_steps: int
    snapshot_every: int


def anchor_store(section: dict[str, Any], base: Path) -> dict[str, Any]:
    store = section.get("store")
    if not isinstance(store, str) or not store.strip():
        return section
    store = store.removeprefix("file://")
    return section | {"store": store.rstrip("/") if is_url(store) else str(base / Path(store).expanduser())}
