"""Choose what a job leaves unset of micro-batch, sharding, recompute and offload: the fastest that fits."""

import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from forerun.job.layout import Layout
from forerun.job.resolved import ResolvedJob
from forerun.job.schema import Job, Offload, Recompute
from forerun.plan.calibration import Calibration
from forerun.plan.estimator import Estimator
from forerun.plan.hardware import Hardware
from forerun.plan.host import overflow
from forerun.plan.workload import Workload

SETTINGS = frozenset({"micro_batch", "sharding", "recompute", "offload"})
AXES = frozenset({"dp", "tp", "pp", "cp", "ep", "virtual_stages", "schedule"})
# Larger micro-batches gain nothing: a CPU's leave its cache, and a GPU is full.
_MOST_MICRO_BATCH_TOKENS = {True: 4096, False: 65536}
# The model cannot tell layouts apart that are this close, so the simpler one is taken.
_SHARDING_HANDICAP = {"none": 1.0, "zero1": 1.01, "zero2": 1.015, "hybrid": 1.02, "full": 1.02}
# No fitted run offloads, so offload has to promise much.
_OFFLOAD_HANDICAP = {"none": 1.0, "optimizer": 1.2, "all": 1.22}
_RECOMPUTES: tuple[Recompute, ...] = ("none", "selective", "full")
_OFFLOADS: tuple[Offload, ...] = ("none", "optimizer", "all")
NO_CALIBRATION = Calibration()


class Candidate(NamedTuple):
    overflow: float  # 1 if it fits, so that the least of several fits best, and is then the fastest
    score: float
    step_seconds: float
    peak_bytes: float
    layout: Layout
    micro_batch: int

    @property
    def rank(self) -> tuple[float, float]:
        return self.overflow, self.score


def unset_keys(job: Job) -> frozenset[str]:
    """Of those that the planner can choose."""
    given = {key for key in job.layout.model_fields_set if getattr(job.layout, key) is not None}
    given |= {"sharding"} if job.layout.shard_group else set()
    return (SETTINGS | AXES) - given - ({"micro_batch"} if job.train.micro_batch else set())


def estimator_of(job: ResolvedJob, hardware: Hardware, calibration: Calibration, ranks: int | None = None) -> Estimator:
    hardware = calibration.applied_to(hardware)
    workload = Workload.of(job)
    run = calibration.run_on(hardware)
    memory_factor = run.memory_factor if run else 1.0
    return Estimator(workload, hardware, ranks or job.layout.ranks, calibration.constants_on(hardware), memory_factor)


def with_choice(job: ResolvedJob, candidate: Candidate) -> ResolvedJob:
    train = job.train.model_copy(update={"micro_batch": candidate.micro_batch})
    return job.model_copy(update={"layout": candidate.layout, "train": train})


def choose_settings(
    job: ResolvedJob, hardware: Hardware, unset: Collection[str], calibration: Calibration | None = None
) -> ResolvedJob:
    """`unset` names the keys that may change, as `unset_keys` gives them. If nothing fits: what comes closest."""
    estimator = estimator_of(job, hardware, calibration or NO_CALIBRATION)
    found = candidates(estimator, job.layout, job.train.micro_batch, unset)
    return with_choice(job, min(found, key=lambda candidate: candidate.rank))


def candidates(
    estimator: Estimator, layout: Layout, micro_batch: int, unset: Collection[str], prune: bool = True
) -> Iterator[Candidate]:
    """On the axes of `layout`. With `prune`, none that only adds recompute or offload to one that fits.

    Nor any offload where some micro-batch fits with neither."""
    sizes = _micro_batches(estimator, layout) if "micro_batch" in unset else [micro_batch]
    recomputes = _RECOMPUTES if "recompute" in unset else (layout.recompute,)
    offloads = _OFFLOADS[: 1 if estimator.hardware.is_cpu else 3] if "offload" in unset else (layout.offload,)
    for sharding in _shardings(estimator, layout) if "sharding" in unset else [{}]:
        needs = dict.fromkeys(sizes, len(recomputes))  # the least recompute at which each size has fitted
        for offload in offloads:
            if offload == "optimizer" and 0 in needs.values():
                break
            for level, recompute in enumerate(recomputes):
                if not (open_sizes := [size for size in sizes if level < needs[size]]):
                    break
                tried = layout.model_copy(update=sharding | {"recompute": recompute, "offload": offload})
                handicap = _SHARDING_HANDICAP[tried.sharding] * _OFFLOAD_HANDICAP[offload]
                for size in open_sizes:
                    footprint = estimator.footprint(tried, size)
                    excess = overflow(estimator, tried, footprint)
                    seconds = sum(estimator.step(tried, size)) if excess <= 1 or not prune else math.inf
                    if excess <= 1 and prune:
                        needs[size] = level
                    yield Candidate(max(1.0, excess), handicap * seconds, seconds, footprint.total, tried, size)


def sampled(estimator: Estimator, layout: Layout, micro_batch: int, unset: Collection[str]) -> Candidate:
    """The best of a few settings, which is enough to tell promising axes from the rest."""
    opens_sharding = "sharding" in unset and layout.dp * layout.cp > 1
    layouts = (
        [layout.model_copy(update={"sharding": name}) for name in ("zero1", "full")] if opens_sharding else [layout]
    )
    size, few = 1 if "micro_batch" in unset else micro_batch, {"recompute"} & set(unset)
    found = (candidate for each in layouts for candidate in candidates(estimator, each, size, few))
    return min(found, key=lambda candidate: candidate.rank)


def _micro_batches(estimator: Estimator, layout: Layout) -> list[int]:
    """Sizes that split a rank's rows as evenly as they can."""
    workload = estimator.workload
    rows = layout.rows_per_rank(workload.global_batch)
    most = max(1, _MOST_MICRO_BATCH_TOKENS[estimator.hardware.is_cpu] * layout.tp * layout.cp // workload.seq_len)
    most = min(most, math.ceil(rows / layout.pp))
    sizes = {most, *(size for power in range(most.bit_length()) for size in (2**power, 3 * 2**power) if size < most)}
    return sorted({math.ceil(rows / math.ceil(rows / size)) for size in sizes}, reverse=True)


def _shardings(estimator: Estimator, layout: Layout) -> list[dict[str, Any]]:
    ranks, domain = layout.dp * layout.cp, max(1, estimator.hardware.domain_gpus // layout.tp)
    plain = ("none", "zero1", "zero2", "full") if ranks > 1 else ("none",)
    groups = sorted({math.gcd(ranks, size) for size in (domain, 8 * domain, 64 * domain)} - {1, ranks})
    shardings: list[dict[str, Any]] = [{"sharding": sharding, "shard_group": None} for sharding in plain]
    return shardings + [{"sharding": "hybrid", "shard_group": group} for group in groups if ranks > domain]
