"""Bring a job that an earlier release stored, in a run folder or a DiLoCo store, up to date."""

from forerun.job.load import Table

# Version 1 had no keys for these, and always trained with these values.
_FIXED_IN_VERSION_1 = {"lr_schedule": "wsd", "min_lr": 0.0, "beta2": 0.95, "newton_schulz_steps": 5}


def migrated_job(table: Table, format_version: int) -> Table:
    if format_version == 1 and "train" in table:
        return table | {"train": _FIXED_IN_VERSION_1 | table["train"]}
    return table


def migrated_run_job(table: Table, format_version: int) -> Table:
    """A run records every choice, so one without train.state_dtype is from a release that had only FP32 state."""
    table = migrated_job(table, format_version)
    return table | {"train": {"state_dtype": "fp32"} | table["train"]} if "train" in table else table
