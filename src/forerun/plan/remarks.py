"""What a plan says besides its figures: whether Forerun can train the job, what was assumed, and advice."""

import math
from collections.abc import Iterator
from dataclasses import replace

from forerun.job.errors import InputError
from forerun.job.hf_config import family_of
from forerun.job.resolved import ResolvedJob
from forerun.job.variants import Variant
from forerun.plan.calibration import Calibration
from forerun.plan.estimator import Estimator
from forerun.plan.failures import GPU_HOURS_PER_FAILURE, RESTART_SECONDS
from forerun.plan.hardware import GIB, Hardware
from forerun.plan.phases import SITE_LINK_GBPS, storage_gbps
from forerun.plan.records import Reliability

_FP8_WORTH_TRYING, _WORTH_ANOTHER_INTERVAL = 1.1, 1.02
_TOLERABLE_STALL_SHARE = 0.005


def why_untrainable(job: ResolvedJob, hardware: Hardware) -> str | None:
    if isinstance(job.shape, Variant):
        return f"Forerun can plan this shape but not train it: it has {job.shape.departures.describe()}."
    if hardware.compiles_steps:
        return f"Forerun can plan for {hardware.accelerator.name} but not train on it: the plan is for an XLA trainer."
    try:
        family_of(job.shape)
    except InputError as error:
        return f"Forerun can plan this shape but not train it. {error}"
    return None


def has_fp8(hardware: Hardware) -> bool:
    return hardware.peak("fp8") > hardware.peak("bf16")


def assumptions(job: ResolvedJob, hardware: Hardware) -> Iterator[str]:
    cluster, accelerator, ranks = job.cluster, hardware.accelerator, job.layout.ranks
    if hardware.kind == "listed":
        if figures := [key for key in accelerator.assumed if key.endswith(("_tflops", "_direction"))]:
            yield f"{accelerator.name}'s {', '.join(figures)}"
        if not hardware.host_memory_bytes:
            yield f"cluster.host_memory = {hardware.node_memory_bytes(ranks) / GIB:,.0f} GiB"
        if ranks > hardware.gpus_per_node and not cluster.gpus_per_node:
            yield f"cluster.gpus_per_node = {hardware.gpus_per_node}"
        if ranks > hardware.domain_gpus and not (cluster.internode_gbps_per_gpu or hardware.fabric):
            yield f"cluster.internode_gbps_per_gpu = {hardware.internode_gbps:g}"
    defaults = {
        "storage_gbps": f"{storage_gbps(job, hardware):.4g}",
        "gpu_hours_per_failure": f"{GPU_HOURS_PER_FAILURE:.0f}",
        "restart": f"{RESTART_SECONDS / 60:g} min",
    } | ({"site_link_gbps": f"{SITE_LINK_GBPS:g}"} if job.diloco else {})
    yield from (f"cluster.{key} = {value}" for key, value in defaults.items() if getattr(cluster, key) is None)


def fp8_advice(job: ResolvedJob, estimator: Estimator, step_seconds: float) -> Iterator[str]:
    workload, hardware = estimator.workload, estimator.hardware
    if workload.precision == "fp32" or workload.fp16 or not has_fp8(hardware):
        return
    other = replace(workload, precision="bf16" if workload.precision == "fp8" else "fp8")
    other_step = Estimator(other, hardware, estimator.ranks, estimator.constants).step(
        job.layout, job.train.micro_batch
    )
    speedup = step_seconds / sum(other_step)
    if workload.precision == "bf16" and speedup >= _FP8_WORTH_TRYING:
        yield f'train.precision = "fp8" would make steps {speedup:.2f} times as fast. Compare its loss in a rehearsal.'
    elif workload.precision == "fp8" and speedup > 0.99:
        yield 'No layer of this shape gains from FP8. Set train.precision = "bf16".'


def calibration_remarks(calibration: Calibration, hardware: Hardware) -> Iterator[str]:
    name = hardware.accelerator.name
    if calibration.run and not calibration.run_on(hardware):
        yield f"The calibration's run was on {calibration.run.accelerator}, so it is not applied to {name}."
    if hardware.is_cpu and (calibration.table or calibration.collectives):
        yield "The calibration's measurements are of accelerators, so they are not applied to a CPU."
    elif calibration.table and name not in calibration.table.accelerators:
        yield f"The calibration has no run on {name}. What it shows of the software is applied."


def advised_interval(reliability: Reliability) -> str | None:
    """The best one, but none longer than pays: checkpoints also guard against stops that are no failures."""
    if reliability.useful_share_at_best < _WORTH_ANOTHER_INTERVAL * reliability.useful_share:
        return None
    long_enough = max(
        reliability.checkpoint_write_seconds, reliability.checkpoint_stall_seconds / _TOLERABLE_STALL_SHARE
    )
    seconds = reliability.best_checkpoint_every_seconds
    seconds = min(seconds, long_enough) if seconds > reliability.checkpoint_every_seconds else seconds
    return f"{math.ceil(seconds / 60)} min" if seconds > 120 else f"{math.ceil(seconds)} s"


def checkpoint_advice(reliability: Reliability) -> Iterator[str]:
    if interval := advised_interval(reliability):
        saved = 1 - reliability.useful_share / reliability.useful_share_at_best
        yield f'train.checkpoint_every = "{interval}" would save up to {saved:.0%} of the time.'


def limit_remarks(job: ResolvedJob, seconds: float, cost: float | None) -> Iterator[str]:
    train = job.train
    if train.max_hours and seconds > 3600 * train.max_hours:
        yield f"train.max_hours would stop the run at about {3600 * train.max_hours / seconds:.0%} of its steps."
    if train.max_cost and cost and cost > train.max_cost:
        yield f"train.max_cost would stop the run at about {train.max_cost / cost:.0%} of its steps."
