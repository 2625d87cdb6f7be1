"""measurements.jsonl: Forerun's own runs on GPUs, a line for each. `make gpu` writes lines of the same form."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

RECORDED = Path(__file__).with_suffix(".jsonl")


class Measurement(BaseModel):
    name: str
    trainer: str = "forerun"
    device: str  # the driver's name
    torch: str
    commit: str | None = None
    tokens_per_s: float  # of whole sequences, in the steps after the first
    peak_gib: float | None = None
    command_seconds: float | None = None  # from the process's start to its end
    phase_seconds: dict[str, float] | None = None
    note: str | None = None
    job: dict[str, Any]  # the sections of a job file, with the model's shape in place of its weights


def read_measurements(path: Path = RECORDED) -> list[Measurement]:
    return [Measurement.model_validate_json(line) for line in path.read_text().splitlines()]


def append_measurement(path: Path, measurement: Measurement) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(measurement.model_dump_json(exclude_defaults=True) + "\n")
