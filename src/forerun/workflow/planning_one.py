"""The plan of one job, with what it leaves unset chosen as `train` would."""

from forerun.job.resolved import ResolvedJob
from forerun.job.schema import Job
from forerun.plan.calibration import Calibration
from forerun.plan.choose import AXES, estimator_of, unset_keys
from forerun.plan.grid import best_starts, means
from forerun.plan.predict import predict
from forerun.plan.records import Plan
from forerun.plan.search import rank_layouts
from forerun.workflow.choosing import with_best_layout
from forerun.workflow.planning_job import Prospect, prospect_of

_WORTH_A_SEARCH = 1.15


def plan_job(given: Job, calibration: Calibration) -> Plan:
    prospect = prospect_of(given, calibration)
    job = with_best_layout(prospect.job, given, prospect.hardware, prospect.gpus, calibration)
    plan, unset = finished_plan(job, prospect, calibration), unset_keys(given)
    if prospect.hardware.is_cpu or prospect.gpus == 1 or not plan.fits or not unset & AXES:
        return plan
    best = rank_layouts(job, prospect.hardware, prospect.gpus, unset, calibration, quick=True).best[:1]
    own_seconds = sum(estimator_of(job, prospect.hardware, calibration).step(job.layout, job.train.micro_batch))
    if not best or (gain := own_seconds / best[0].step_seconds) < _WORTH_A_SEARCH:
        return plan
    note = f"Another layout takes steps about {gain:.1f} times as fast. `--search` finds it."
    return plan.model_copy(update={"notes": (*plan.notes, note)})


def finished_plan(job: ResolvedJob, prospect: Prospect, calibration: Calibration, advise: bool = True) -> Plan:
    """With the best start, where the job has the grid's hours."""
    cluster, notes = job.cluster, list(prospect.notes)
    if job.layout.ranks < prospect.gpus:
        notes.append(
            f"The layout uses {job.layout.ranks:,} of the {prospect.gpus:,} devices, and only those are counted."
        )
    if usual := {key: mean for key, mean in means(prospect.grid).items() if getattr(cluster, key) is None}:
        job = job.model_copy(update={"cluster": cluster.model_copy(update=usual)})
        notes.append(f"Taken as the mean of cluster.grid_hours: {', '.join(usual)}.")
    plan = predict(job, prospect.hardware, calibration, advise)
    starts = best_starts(prospect.grid, 24 * plan.days, plan.energy_mwh) if prospect.grid else None
    return plan.model_copy(update={"starts": starts, "notes": (*plan.notes, *notes)})
