"""A job with all its choices made, by the planner. `plan` and `train` both come through here."""

import math
from dataclasses import replace

from forerun.job.machine import Machine
from forerun.job.resolved import ResolvedJob, plain_precision
from forerun.job.schema import Job
from forerun.plan.calibration import Calibration
from forerun.plan.choose import AXES, choose_settings, unset_keys, with_choice
from forerun.plan.hardware import Hardware
from forerun.plan.predict import predict
from forerun.plan.search import rank_layouts
from forerun.workflow.sizing import NOMINAL_MFU, Text, makes_one_pass, precision_on, resolve


def with_own_speed(machine: Machine, hardware: Hardware, job: Job) -> Machine:
    """A measured peak is rounded, so that one job on one GPU gives one model."""
    peak = hardware.peak(plain_precision(precision_on(machine, job), job.train))
    return replace(machine, gpu_peak_flops_per_s=peak if hardware.kind == "listed" else 2.0 ** round(math.log2(peak)))


def planned_job(
    job: Job,
    text: Text,
    machine: Machine,
    hardware: Hardware,
    calibration: Calibration,
    flops_per_s: float | None = None,
) -> ResolvedJob:
    """A length that is left unset fills its budget at `flops_per_s`, or else at the speed that is predicted."""
    machine = with_own_speed(machine, hardware, job)
    resolved = resolve(job, text, machine, flops_per_s or NOMINAL_MFU * machine.gpu_peak_flops_per_s)
    resolved = with_best_layout(resolved, job, hardware, machine.devices.count, calibration)
    if flops_per_s or job.train.steps or job.train.tokens or job.train.epochs or makes_one_pass(job):
        return resolved
    plan = predict(resolved, hardware, calibration, advise=False)
    return planned_job(job, text, machine, hardware, calibration, plan.tokens_per_s_per_gpu * plan.flops_per_token)


def with_best_layout(
    resolved: ResolvedJob, given: Job, hardware: Hardware, gpus: int, calibration: Calibration
) -> ResolvedJob:
    """Data parallelism alone, unless it cannot fit or would leave whole nodes idle."""
    unset = unset_keys(given)
    resolved = choose_settings(resolved, hardware, unset, calibration)
    if hardware.is_cpu or gpus == 1 or not unset >= AXES:
        return resolved
    leaves_nodes_idle = resolved.layout.ranks < gpus > hardware.gpus_per_node
    if leaves_nodes_idle or not predict(resolved, hardware, calibration, advise=False).fits:
        best = rank_layouts(resolved, hardware, gpus, unset, calibration, quick=True).best
        return with_choice(resolved, best[0]) if best else resolved
    return resolved
