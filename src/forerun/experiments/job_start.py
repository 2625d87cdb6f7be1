"""Trials that begin the job's own run: its first steps, which `train` continues, and cool-downs from them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from forerun.core.errors import InputError
from forerun.experiments.experiment import PreparedJob
from forerun.experiments.scheduler import Task
from forerun.experiments.target import TRIAL_OUTPUTS, Target, without
from forerun.experiments.variants import Settings
from forerun.job.load import validate_job
from forerun.job.stages import RUN_LIMITS
from forerun.plan.forecast.cool_downs import CoolDown, design_cool_downs, has_decay
from forerun.plan.forecast.design import NARROWER_SIZE
from forerun.plan.forecast.job_size import size_of
from forerun.runs.ranking import result_settings
from forerun.train.worker_config import Outputs


@dataclass(frozen=True)
class JobStart:
    """Each list has the longest first."""

    parts: list[Task]  # of one run, which pauses where each cool-down branches
    cool_downs: list[Task]
    narrower: Task  # another model, with the steps and the schedule of the shortest cool-down
    is_reusable: bool  # by `train`. Otherwise its only use is in the cool-downs

    @property
    def steps(self) -> int:
        return self.parts[0].last_step

    @property
    def flops(self) -> float:
        return sum(part.flops for part in self.parts)

    def in_order(self) -> Iterator[Task]:
        """A cool-down runs before the next part can prune its checkpoint."""
        for part, cool_down in zip(reversed(self.parts), reversed(self.cool_downs), strict=True):
            yield part
            yield cool_down


def can_continue_here(target: Target) -> bool:
    """Whether `train` would take the same steps on this machine, to the job's end."""
    experiment = target.experiment
    if target.job.train.patience or experiment.given.diloco.store:
        return False
    with suppress(InputError):  # the job's layout may need more devices
        local = experiment.resolved(target.variant)
        plan = experiment.plan(target.variant, local)
        settings = [result_settings(validate_job(job.table(), "the job")) for job in (local, target.job)]
        has_devices = plan.accelerator == target.plan.accelerator and local.layout.ranks == target.job.layout.ranks
        return plan.fits and has_devices and settings[0] == settings[1]
    return False


def start_within(share: float, target: Target, is_reusable: bool) -> JobStart | None:
    """None if this share of the job's compute would not get far enough."""
    train = target.job.train
    narrower = target.with_own_schedule(NARROWER_SIZE)
    narrower_size = size_of(target.experiment.resolved(narrower)).flops_per_token / size_of(target.job).flops_per_token
    designs = design_cool_downs(train, share, narrower_size)
    if not designs:
        return None
    folder_name = f"first-{designs[0].branch_step}-steps"
    variant = without(target.variant, *RUN_LIMITS) if is_reusable else target.with_own_schedule(1)
    resolved = target.experiment.resolved(variant)
    parts = []
    for design, first_step in zip(designs, [*(design.branch_step for design in designs[1:]), 0], strict=True):
        outputs = Outputs(report=is_reusable, trackers=False, pause_step=design.branch_step)
        name = f"{folder_name}-to-{design.branch_step}"
        parts.append(Task(name, variant, resolved, outputs, first_step=first_step, folder_name=folder_name))
    cool_downs = [_cool_down(target, variant, folder_name, design) for design in designs]
    return JobStart(parts, cool_downs, _narrower_trial(target, narrower, designs[-1]), is_reusable)


def _narrower_trial(target: Target, narrower: PreparedJob, design: CoolDown) -> Task:
    variant = narrower.changed(_cool_down_keys(target, design))
    resolved = target.experiment.resolved(variant)
    name = f"hidden={resolved.shape.hidden}_cool-down-from-{design.branch_step}"
    return Task(name, variant, resolved, TRIAL_OUTPUTS)


def _cool_down(target: Target, origin: PreparedJob, origin_name: str, design: CoolDown) -> Task:
    variant = origin.changed(_cool_down_keys(target, design))
    return Task(
        f"{origin_name}_cool-down-from-{design.branch_step}",
        variant,
        target.experiment.resolved(variant),
        TRIAL_OUTPUTS,
        first_step=design.branch_step,
        branches_from=origin_name,
    )


def _cool_down_keys(target: Target, design: CoolDown) -> Settings:
    """A job whose learning rate never decays has trials of the same kind."""
    train = target.job.train
    return {
        "train.steps": design.last_step,
        "train.lr": train.lr,
        "train.lr_schedule": "wsd" if has_decay(train) else "constant",
        "train.decay_fraction": 1 - design.branch_step / design.last_step,
        "train.validate_every": 0,
        "train.tensorboard": False,
    }
