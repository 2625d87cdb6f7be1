"""Choose a forecast's trials within its budget, and read their results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from forerun.core.errors import InputError
from forerun.experiments.experiment import Experiment
from forerun.experiments.scheduler import Task
from forerun.experiments.target import Target
from forerun.plan.forecast.budget import Budget
from forerun.plan.forecast.design import USUAL_SHARE, TrialDesign, design_trials, tuned_rung
from forerun.plan.forecast.job_size import flops_of, size_of, tokens_of
from forerun.plan.forecast.loss_models import Trial
from forerun.plan.forecast.tuning import FEWEST_STEPS
from forerun.report.units import duration

_MOST_VARIANTS_SHARE = 0.7
_FITTING_ROUNDS, _ENOUGH_USED = 8, 0.8
_SKIPPED_PHASES = ("samples", "export", "checkpoint")


@dataclass(frozen=True)
class Trials:
    ladder: list[Task]  # the costliest first
    narrower: Task | None
    untuned: Task | None  # the rung with the job's own settings, at the length of `tuning`
    tuning: dict[tuple[float, float], Task]  # by the factors on the default learning rate and batch size
    variants: list[Task]

    @property
    def tasks(self) -> list[Task]:
        """The costliest first, so that the workers finish together."""
        tasks = [*self.ladder, *filter(None, [self.narrower, self.untuned]), *self.tuning.values(), *self.variants]
        return sorted({task.name: task for task in tasks}.values(), key=lambda task: -flops_of(task.resolved))

    def seconds(self, experiment: Experiment) -> float:
        """As the planner expects, if they run one after another."""
        plans = [experiment.plan(task.variant, task.resolved) for task in self.tasks]
        return sum(plan.seconds - sum(plan.phase_seconds.get(phase, 0) for phase in _SKIPPED_PHASES) for plan in plans)

    def check_fit(self, experiment: Experiment) -> None:
        largest = max(self.tasks, key=lambda task: size_of(task.resolved).params)
        try:
            experiment.preflight(largest.variant)[1].checked_plan(largest.resolved)
        except InputError as error:
            raise InputError(f"The largest trial does not fit on this machine. {error}") from error


def result_of(experiment: Experiment, task: Task | None) -> Trial | None:
    if task is None or (outcome := experiment.record.outcomes[task.name]).val_loss is None:
        return None
    return Trial(size_of(task.resolved), tokens_of(task.resolved), outcome.val_loss, outcome.copying_score)


def trials_within(budget: Budget, target: Target, default: Target, variants: Sequence[Target]) -> Trials:
    """`default` is the job with the default learning rate and batch size. Time and money go by the trials' plans."""
    if budget.unit == "share":
        return _trials(budget.amount, target, default, variants)
    experiment, share, fitting = target.experiment, USUAL_SHARE, None
    allowed_seconds = budget.amount if budget.unit == "seconds" else budget.amount / _dollars_per_second(target)
    needed_seconds = math.inf
    for _ in range(_FITTING_ROUNDS):
        try:
            trials = _trials(share, target, default, variants)
        except InputError:
            if needed_seconds == math.inf:
                raise
            break
        if (seconds := trials.seconds(experiment)) <= allowed_seconds:
            fitting = trials
            if share == 1 or seconds > _ENOUGH_USED * allowed_seconds:
                break
        share, needed_seconds = min(1.0, 0.95 * share * allowed_seconds / seconds), min(needed_seconds, seconds)
    if fitting is None:
        raise InputError(
            f"The budget allows {duration(allowed_seconds)}, and the trials need about {duration(needed_seconds)}. "
            "Raise --budget."
        )
    return fitting


def _dollars_per_second(target: Target) -> float:
    machine = target.experiment.machine
    if not (price := target.plan.price_per_gpu_hour):
        raise InputError("A budget in money needs cluster.price_per_gpu_hour, for which a CPU machine is one device.")
    return price / 3600 * (machine.devices.count if machine.kind == "cuda" else 1)


def _trials(share: float, target: Target, default: Target, variants: Sequence[Target]) -> Trials:
    own, usual = target.job.train, default.job.train
    has_defaults = (own.lr, own.global_batch) == (usual.lr, usual.global_batch)
    for_variants = min(_MOST_VARIANTS_SHARE, len(variants) / (len(variants) + 1)) * share
    designs = design_trials(target.method, share - for_variants, True, has_defaults, target.least_rung)
    centre = default.trial(tuned_rung(designs))
    if tunes := bool(centre and centre.resolved.train.steps >= FEWEST_STEPS):
        assert centre is not None
        tuned = {one.factors: default.trial(one, *one.factors) for one in designs if one.factors}
        tuning = {(1.0, 1.0): centre} | {factors: task for factors, task in tuned.items() if task}
    else:
        designs, tuning = design_trials(target.method, share - for_variants, False, has_defaults, target.least_rung), {}
    tasks = {design: target.trial(design) for design in designs if design.role != "tuning"}
    ladder = {task.name: task for design, task in tasks.items() if task and design.role == "ladder"}
    compared = [variant.trial(_variant_design(variant, target, for_variants / len(variants))) for variant in variants]
    if len(ladder) < 2 or not all(compared):
        raise InputError(
            f"{share:.2%} of this job is too little for trials, since it has only {own.steps:,} steps. Raise --budget, "
            "or run the job itself."
        )
    trials = Trials(
        sorted(ladder.values(), key=lambda task: -flops_of(task.resolved)),
        next((task for design, task in tasks.items() if design.role == "narrower"), None),
        tasks[tuned_rung(designs)] if tunes else None,
        tuning,
        list(filter(None, compared)),
    )
    # Rounding to whole steps leaves some of the budget, which the largest trial can use.
    other_flops = sum(flops_of(task.resolved) for task in trials.tasks if task is not trials.ladder[0])
    largest = target.trial(designs[0]._replace(compute=share - other_flops / flops_of(target.job))) or trials.ladder[0]
    return replace(trials, ladder=[largest, *trials.ladder[1:]])


def _variant_design(variant: Target, target: Target, share: float) -> TrialDesign:
    compute = min(1.0, share * flops_of(target.job) / flops_of(variant.job))
    return variant.least_rung.nearest(compute) if target.method == "size" else TrialDesign("ladder", 1.0, compute)
