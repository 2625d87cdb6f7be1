"""Whether a run that has begun is finished, can go on, and in what its job has changed."""

from typing import Any

from forerun.job.errors import InputError
from forerun.job.hub import read_json_object
from forerun.job.load import differences, validate_job
from forerun.job.resolved import ResolvedJob
from forerun.runs.checkpoints import newest_checkpoint_step
from forerun.runs.folder import RunFolder

_WITHOUT_EFFECT_ON_RESULT = (
    *("layout.", "cluster.", "diloco.", "train.steps", "train.tokens", "train.micro_batch", "train.compile"),
    *("train.max_", "train.tensorboard", "train.mlflow"),
    *("train.checkpoint_every", "train.keep_checkpoints", "train.validate_every"),
)


def check_can_go_on(run: RunFolder, resolved: ResolvedJob) -> None:
    reached = newest_checkpoint_step(run)
    if run.model.exists() and not reached:
        raise InputError(
            f"{run.path} has no checkpoint to go on from. To train further, set model.weights to {run.model} "
            "and choose another --out."
        )
    if resolved.train.steps < reached and not resolved.shared_tokens:
        raise InputError(
            f"{run.path} is at step {reached:,}, past this job's {resolved.train.steps:,}. Choose another --out."
        )


def changes_since_last_start(run: RunFolder, resolved: ResolvedJob) -> dict[str, str]:
    sections = {"train", "layout", "diloco", "cluster"}
    before, after = (job.model_dump(include=sections) for job in (run.job(), validate_job(resolved.table(), "the job")))
    changed = differences(before, after)
    shown = {key: ["unset" if value is None else value for value in pair] for key, pair in changed.items()}
    return {key: f"{key} changed from {old} to {new}." for key, (old, new) in shown.items()}


def summary_if_finished(run: RunFolder, resolved: ResolvedJob) -> dict[str, Any] | None:
    if not (run.summary_file.exists() and run.model.exists() and run.report_file.exists()):
        return None
    summary = read_json_object(run.summary_file)
    if resolved.shared_tokens:
        if summary["stopped_by"] != "steps" or summary["tokens"] < resolved.shared_tokens:
            return None
    elif (summary["steps"], summary["stopped_by"]) != (resolved.train.steps, "steps"):
        return None
    changes = changes_since_last_start(run, resolved)
    # The old result must not pass for that of other settings.
    if unapplied := [text for key, text in changes.items() if not key.startswith(_WITHOUT_EFFECT_ON_RESULT)]:
        raise InputError(
            f"{run.path} is finished, but {' '.join(unapplied)} Choose another --out, or raise train.steps."
        )
    return summary | {"run": str(run.path)}
