"""Plan one job, choosing its unset values as `train` would."""

from contextlib import suppress
from pathlib import Path

from forerun.arch.pipeline_stages import stage_layers
from forerun.core.errors import InputError
from forerun.job.load import validate_job, with_settings
from forerun.job.lr_schedule import as_schedule_of_its_own
from forerun.job.resolved import ResolvedJob, TrainerName
from forerun.job.schema import Job
from forerun.plan.calibration.record import Calibration
from forerun.plan.grid import best_starts, means
from forerun.plan.left_out import left_out_of
from forerun.plan.predict import predict
from forerun.plan.records import Change, Plan
from forerun.plan.resolve.target_cluster import PlannedJob, planned_job
from forerun.plan.search.settings import unset_keys
from forerun.plan.trainers import other_trainer
from forerun.plan.trainers.common import omissions


def plan_job(given: Job, calibration: Calibration, trainer: TrainerName | None = None) -> Plan:
    planned = planned_job(given, calibration, trainer)
    return finished_plan(planned.job, planned)


def finished_plan(job: ResolvedJob, planned: PlannedJob, advise: bool = True) -> Plan:
    """Predict the job. Add another trainer's launch file, and the best start time if grid data is given."""
    given, cluster, notes = planned.given, job.cluster, list(planned.notes)
    if job.layout.ranks < planned.gpus:
        notes.append(
            f"Using all {planned.gpus:,} devices gains too little, so the plan uses and counts {job.layout.ranks:,}."
        )
    if typical := {key: mean for key, mean in means(planned.grid).items() if getattr(cluster, key) is None}:
        job = job.model_copy(update={"cluster": cluster.model_copy(update=typical)})
        notes.append(f"Taken as the mean of cluster.grid_hours: {', '.join(typical)}.")
    plan = predict(
        job, planned.hardware, planned.calibration, advise, not given.train.checkpoint_every, Path() if advise else None
    )
    left_out = left_out_of(given.model)
    launch = _launch(job, plan, planned, left_out) if advise else None
    if launch:
        notes += omissions(job, plan.reliability.checkpoint_every_steps)
    name = given.model.like or given.model.weights
    return plan.model_copy(
        update={
            "model": name and _without_folders(name),
            "left_out": left_out,
            "launch": launch,
            "smallest_change": plan.smallest_change and _priced(plan.smallest_change, planned),
            "starts": best_starts(planned.grid, 24 * plan.days, plan.energy_mwh) if planned.grid else None,
            "notes": (*plan.notes, *notes),
        }
    )


def _without_folders(name: str) -> str:
    path = Path(name)
    return (path.parent.name if path.name == "config.json" else path.name) if path.is_absolute() else name


def _launch(job: ResolvedJob, plan: Plan, planned: PlannedJob, left_out: tuple[str, ...]) -> str | None:
    trainer, accelerator = other_trainer(job.trainer), planned.hardware.accelerator
    if trainer is None or not plan.fits or trainer.refusal(job, accelerator):
        return None
    job = job.model_copy(update={"cluster": job.cluster.model_copy(update={"accelerator": accelerator.name})})
    job = job.model_copy(update={"train": as_schedule_of_its_own(job.train)})
    stages = stage_layers(job.shape, job.layout.stages, job.train.seq_len)
    gpus_per_node = min(planned.hardware.gpus_per_node, job.layout.ranks)
    reliability = plan.reliability
    return trainer.launch(
        job, stages, gpus_per_node, reliability.checkpoint_every_steps, reliability.saves_async, left_out
    )


def _priced(change: Change, planned: PlannedJob) -> Change:
    """Add the figures of the changed job's plan. Keys that the job leaves unset are chosen again."""
    unset, table = unset_keys(planned.given), planned.given.model_dump(exclude_unset=True)
    settings = {key: value for key, value in change.settings.items() if key.partition(".")[2] not in unset}
    with suppress(InputError):
        changed = planned_job(
            validate_job(with_settings(table, settings), "the change"), planned.calibration, planned.job.trainer
        )
        if (plan := finished_plan(changed.job, changed, advise=False)).fits:
            return Change(settings=settings, **plan.model_dump(include=set(Change.model_fields)))
    return change
