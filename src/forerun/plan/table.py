"""Predict the rows of a table of runs, and score those that have measurements."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from forerun.counts.variants import total_parameters
from forerun.job.layout import Layout
from forerun.job.schema import Recompute, Sharding
from forerun.plan.basis import basis_of
from forerun.plan.calibration import Calibration
from forerun.plan.choose import NO_CALIBRATION
from forerun.plan.constants import Constants
from forerun.plan.estimator import Estimator
from forerun.plan.hardware import GIB
from forerun.plan.published import Described, Run, with_settings
from forerun.plan.timing import Work, step_seconds
from forerun.plan.workload import Workload

_MOST_MICRO_BATCH_TOKENS = 2**15
_PRIORS = Constants()  # these choose a micro-batch, so that the choice depends on no fit


class Settled(NamedTuple):
    """A row with its empty cells filled."""

    work: Work
    workload: Workload
    layout: Layout
    micro_batch: int
    tokens_per_gpu: float  # a step
    peak_mem_gib: float
    fits: bool


def settle(described: Described, calibration: Calibration = NO_CALIBRATION) -> Settled:
    """Whoever ran it took the usual settings, or else the next that fit."""
    hardware, short_bytes = calibration.applied_to(described.hardware), 0.0
    for sharding, recompute, lean in _settings(described):
        workload, layout = with_settings(described, sharding, recompute, lean)
        estimator = Estimator(workload, hardware, layout.ranks, _PRIORS)
        peaks = {size: estimator.footprint(layout, size).total for size in _micro_batches(described)}
        if fitting := [size for size, peak_bytes in peaks.items() if peak_bytes <= estimator.usable_bytes]:
            break
        if recompute != "full":
            short_bytes = min(peaks.values()) - estimator.usable_bytes
    micro_batch = min(fitting or [min(peaks)], key=lambda size: sum(estimator.step(layout, size)))
    work, peak_bytes = estimator.work(layout, micro_batch), peaks[micro_batch]
    if fitting and recompute == "full" and short_bytes:  # then only as many layers are recomputed as must be
        work = _with_recomputed_share(work, short_bytes / (short_bytes + estimator.usable_bytes - peak_bytes))
        peak_bytes = estimator.usable_bytes
    tokens = workload.global_batch * workload.seq_len / layout.ranks
    return Settled(work, workload, layout, micro_batch, tokens, peak_bytes / GIB, bool(fitting))


def _with_recomputed_share(work: Work, share: float) -> Work:
    whole = work.micro_batch
    kernels = whole.kernels._replace(redone_flops=share * whole.kernels.redone_flops)
    return Work(whole._replace(kernels=kernels, redone_attention=share, redone_pointwise=share), work.around)


def _settings(described: Described) -> Iterator[tuple[Sharding, Recompute, bool]]:
    """Sharding, recompute and whether the trainer is lean, in the order in which people try them."""
    layout, hardware, sharding = described.layout, described.hardware, described.sharding
    unsplit = layout.tp * layout.pp * layout.ep == 1
    if sharding is None:
        weights_fill_device = 2 * total_parameters(described.workload.shape) > 0.8 * hardware.memory_bytes
        sharding = "full" if (unsplit and weights_fill_device) or hardware.accelerator.family == "tpu" else "zero1"
    tried: list[tuple[Sharding, Recompute]] = [(sharding, described.recompute or "none")]
    if described.recompute is None:
        if described.sharding is None and unsplit:
            tried.append((sharding := "full", "none"))
        tried += [(sharding, "selective"), (sharding, "full")]
    return ((*settings, lean) for settings in tried for lean in (False, True))


def _micro_batches(described: Described) -> list[int]:
    workload, layout = described.workload, described.layout
    rows = layout.rows_per_rank(workload.global_batch)
    if described.micro_batch:
        return [min(described.micro_batch, rows)]
    most = max(1, min(rows, _MOST_MICRO_BATCH_TOKENS * layout.cp // workload.seq_len))
    return [2**power for power in range(most.bit_length() - 1, -1, -1)]


def predict_row(described: Described, calibration: Calibration = NO_CALIBRATION) -> dict[str, Any]:
    hardware, settled = described.hardware, settle(described, calibration)
    run, peak_gib, fits = calibration.run_on(hardware), settled.peak_mem_gib, settled.fits
    seconds = sum(step_seconds(settled.work, calibration.constants_on(hardware))) * (run.step_factor if run else 1)
    if calibration.table and calibration.table.memory_factor != 1:
        peak_gib *= calibration.table.memory_factor
        fits = peak_gib * GIB <= hardware.memory_bytes
    basis, _, spread = basis_of(settled.workload, hardware, settled.layout, settled.micro_batch, calibration)
    rate = settled.tokens_per_gpu / seconds
    return {
        "tokens_per_s_per_gpu": rate,
        "tokens_per_s_per_gpu_range": {"low": rate * math.exp(-spread), "high": rate * math.exp(spread)},
        "step_seconds": seconds,
        "peak_mem_gib": peak_gib,
        "fits": fits,
        "basis": basis,
    }


def predict_table(runs: Sequence[Run], calibration: Calibration = NO_CALIBRATION) -> list[dict[str, Any]]:
    """An error is predicted over measured, less one, in percent."""
    rows = []
    for run in runs:
        row: dict[str, Any] = {"id": run.id} | predict_row(run.described, calibration)
        rate, peak_gib, fits = run.measured
        if rate:
            row |= {"measured_tokens_per_s_per_gpu": rate, "error_pct": 100 * (row["tokens_per_s_per_gpu"] / rate - 1)}
            row["in_range"] = (
                row["tokens_per_s_per_gpu_range"]["low"] <= rate <= row["tokens_per_s_per_gpu_range"]["high"]
            )
        if peak_gib:
            row |= {"measured_peak_mem_gib": peak_gib, "mem_error_pct": 100 * (row["peak_mem_gib"] / peak_gib - 1)}
        if fits is not None:
            row["fits_right"] = row["fits"] == fits
        rows.append(row | ({"source": run.source} if run.source else {}))
    return rows


def scores_by_source(rows: Sequence[dict[str, Any]]) -> dict[str, dict[str, float]]:
    """Mean absolute errors and shares, in percent, of what each source has measured."""
    values: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        for key, scale in (("error_pct", 1), ("in_range", 100), ("mem_error_pct", 1), ("fits_right", 100)):
            if key in row:
                values[row.get("source", "all rows")][key].append(abs(scale * row[key]))
    return {source: {key: statistics.fmean(found) for key, found in own.items()} for source, own in values.items()}
