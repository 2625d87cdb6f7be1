"""Bring a job that an earlier release stored, in a run folder or a DiLoCo store, up to date."""

from forerun.job.load import Table

# Version 1 had no keys for these, and always trained with these values.
_FIXED_IN_VERSION_1 = {"lr_schedule": "wsd", "min_lr": 0.0, "beta2": 0.95, "newton_schulz_steps": 5}
# A stored job has all its values chosen, so one without these keys is from a release that had no other choice.
_FIXED_IF_ABSENT = {"state_dtype": "fp32"}


def migrated_job(table: Table, format_version: int) -> Table:
    if "train" not in table:
        return table
    fixed = _FIXED_IF_ABSENT | (_FIXED_IN_VERSION_1 if format_version == 1 else {})
    return table | {"train": fixed | table["train"]}
