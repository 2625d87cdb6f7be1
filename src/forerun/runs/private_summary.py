"""A run's summary as it may leave the machine when `train.log_samples` is off."""

from typing import Any


def without_dataset_text(summary: dict[str, Any]) -> dict[str, Any]:
    """Remove the samples, and the notes and events, whose error messages may quote a record."""
    return summary | {"sample": None, "samples": [], "samples_note": None, "events": []}
