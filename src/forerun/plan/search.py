"""Rank the layouts that `train` accepts on a number of devices."""

import math
from collections.abc import Collection, Iterator
from itertools import product
from typing import NamedTuple

from forerun.job.layout import Layout, layout_problems
from forerun.job.resolved import ResolvedJob
from forerun.plan.calibration import Calibration
from forerun.plan.choose import Candidate, candidates, estimator_of, sampled
from forerun.plan.estimator import Estimator
from forerun.plan.hardware import Hardware

_VIRTUAL_STAGES = (1, 2, 3, 4, 6, 8)
_AXIS_HANDICAP = 1.005  # for each axis in use, so that of two equal layouts the simpler wins
_MOST_PIPELINED_LAYERS = 512  # balancing stages takes the square of the layers
_QUICKLY_REFINED = 5
_MOST_IDLE_SHARE = 0.5


class Ranking(NamedTuple):
    best: list[Candidate]  # for each set of axes its best settings, the best first
    layouts: int  # that were priced


def _divisors(number: int, most: int) -> list[int]:
    return [divisor for divisor in range(1, min(number, most) + 1) if number % divisor == 0]


def axis_layouts(estimator: Estimator, given: Layout, unset: Collection[str], quick: bool = False) -> Iterator[Layout]:
    """`quick` leaves out what seldom wins: fine interleaving, and splits that no one needs."""
    workload, ranks = estimator.workload, estimator.ranks
    shape, batch = workload.shape, workload.global_batch

    def values(axis: str, open_values: list[int]) -> list[int]:
        return open_values if axis in unset else [getattr(given, axis)]

    most_tp = min(shape.kv_heads, 8) if quick else shape.kv_heads
    most_pp = shape.layers if shape.layers <= _MOST_PIPELINED_LAYERS else 1
    tps, pps = values("tp", _divisors(ranks, most_tp)), values("pp", _divisors(ranks, most_pp))
    for tp, pp in product(tps, pps):
        if ranks % (tp * pp):
            continue
        cps = [
            cp
            for cp in _divisors(ranks // (tp * pp), min(shape.heads, workload.seq_len))
            if ranks <= batch * tp * pp * cp
        ]
        for cp in values("cp", cps[: 2 if quick else None]):
            dp, spare = divmod(ranks, tp * pp * cp)
            if spare or dp not in values("dp", [dp]):
                continue
            eps = _divisors(math.gcd(dp, shape.moe.experts), dp) if shape.moe else [1]
            stages = (
                [1] if pp == 1 or ("schedule" not in unset and given.schedule != "interleaved") else _VIRTUAL_STAGES
            )
            stages = [count for count in stages if not quick or count in (1, 4)]
            for ep, virtual in product(values("ep", eps[::-2] if quick else eps), values("virtual_stages", stages)):
                schedule = ("interleaved" if virtual > 1 else "1f1b") if "schedule" in unset else given.schedule
                axes: dict[str, object] = {
                    "dp": dp,
                    "tp": tp,
                    "pp": pp,
                    "cp": cp,
                    "ep": ep,
                    "virtual_stages": virtual,
                    "schedule": schedule,
                }
                if "sharding" in unset:
                    axes |= {"sharding": "none", "shard_group": None}
                if not layout_problems(layout := given.model_copy(update=axes), shape, batch):
                    yield layout


def rank_layouts(
    job: ResolvedJob,
    hardware: Hardware,
    gpus: int,
    unset: Collection[str],
    calibration: Calibration,
    quick: bool = False,
) -> Ranking:
    """On all the devices, or on the most that some layout can use. A `quick` search refines only the likeliest axes."""
    for ranks in _counts_downward(gpus):
        estimator, best, layouts = estimator_of(job, hardware, calibration, ranks), [], 0
        axes = list(axis_layouts(estimator, job.layout, unset, quick))
        if quick:
            axes.sort(key=lambda layout: sampled(estimator, layout, _micro_batch(job, layout), unset).rank)
        for layout in axes[: _QUICKLY_REFINED if quick else None]:
            found = list(candidates(estimator, layout, _micro_batch(job, layout), unset))
            winner, layouts = min(found, key=lambda candidate: candidate.rank), layouts + len(found)
            in_use = sum(size > 1 for size in (layout.tp, layout.pp, layout.cp, layout.ep, layout.virtual_stages))
            best.append(winner._replace(score=winner.score * _AXIS_HANDICAP**in_use))
        if best:
            return Ranking(sorted(best, key=lambda candidate: candidate.rank), layouts)
    return Ranking([], 0)


def _micro_batch(job: ResolvedJob, layout: Layout) -> int:
    return min(job.train.micro_batch, layout.rows_per_rank(job.train.global_batch))


def _counts_downward(gpus: int) -> Iterator[int]:
    """Ever rounder numbers."""
    rounded = dict.fromkeys(gpus >> shift << shift for shift in range(gpus.bit_length()))
    return (count for count in rounded if count >= (1 - _MOST_IDLE_SHARE) * gpus)
