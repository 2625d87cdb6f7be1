"""Whether a run that has begun is finished, can go on, and in what its job has changed."""

from typing import Any

from forerun.job.errors import InputError
from forerun.job.load import differences, validate_job
from forerun.job.resolved import ResolvedJob
from forerun.job.weights_checksum import is_damaged
from forerun.runs.checkpoints import newest_checkpoint_step
from forerun.runs.folder import Finish, RunFolder
from forerun.runs.metrics import read_steps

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


def finishes_so_far(run: RunFolder) -> list[Finish]:
    """With the exported step, if that is the end of the job as it was last run."""
    identity = run.identity()
    step, known = identity.exported_step or 0, [finish.step for finish in identity.finishes]
    if step < (run.job().train.steps or 1) or step in known or not run.validation_file.exists():
        return identity.finishes
    losses = [record.val_loss for record in read_steps(run.metrics_file) if record.step == step]
    finish = Finish(step=step, val_loss=(losses or [None])[-1], validation_fingerprint=run.validation_fingerprint())
    return [*identity.finishes, finish]


def summary_if_finished(run: RunFolder, resolved: ResolvedJob) -> dict[str, Any] | None:
    summary = run.summary()
    if not (summary and run.report_file.exists()) or not (run.model / "config.json").exists() or is_damaged(run.model):
        return None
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
