"""Fit the planner's constants to the published runs: `python -m benchmarks.plan_fit` writes plan/fitted.json.

plan_published.csv holds 1,501 runs from 12 public tables. A row without `source_url` has that of the row before.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from forerun.plan.basis import extent
from forerun.plan.constants import FITTED_FILE, Constants, MemoryConstants
from forerun.plan.estimator import Estimator
from forerun.plan.hardware import GIB
from forerun.plan.inference import calibrate_constants, fit_constants, log_seconds, stacked
from forerun.plan.published import Run, read_runs
from forerun.plan.table import settle

PUBLISHED = Path(__file__).with_name("plan_published.csv")
CALIBRATION_ROWS = 5
_MEMORY_PRIOR = MemoryConstants()
_MEMORY_PRIOR_SPREADS = np.array([0.05 if name == "usable_share" else 0.4 for name in MemoryConstants._fields])
_MEMORY_SPREAD = 0.05
_MOST_INDEPENDENT_ROWS = 60


def weights_by_source(sources: np.ndarray, most_rows: float = 1) -> np.ndarray:
    """With these, no source counts for more than `most_rows` rows."""
    _, index, sizes = np.unique(sources, return_inverse=True, return_counts=True)
    return np.minimum(1, most_rows / sizes)[index]


class MemoryRows(NamedTuple):
    """Memory is linear in its constants: a row's bytes are `base + slopes @ constants`."""

    sources: np.ndarray
    base: np.ndarray
    slopes: np.ndarray
    limit_bytes: np.ndarray  # what was measured, or else the device's memory
    outcome: np.ndarray  # 0 for a measured peak, -1 for a run that fitted, 1 for one that did not

    @classmethod
    def of(cls, runs: Sequence[Run]) -> "MemoryRows":
        rows = []
        for run in runs:
            described, (_, peak_gib, fits) = run.described, run.measured
            if not (described.recompute and described.micro_batch):
                continue
            settled = settle(described, _MEMORY_PRIOR)
            # Whether a run fits is decided by its lean settings.
            workload = replace(settled.workload, lean=not peak_gib)
            estimator = Estimator(workload, described.hardware, settled.layout.ranks, Constants(), _MEMORY_PRIOR)
            probes = np.array(_MEMORY_PRIOR) + np.vstack([np.zeros(len(_MEMORY_PRIOR)), np.eye(len(_MEMORY_PRIOR))])
            totals = estimator.bytes_under(MemoryConstants(*probes.T), settled.layout, settled.micro_batch)
            slopes = totals[1:] - totals[0]
            limit_bytes = peak_gib * GIB if peak_gib else described.hardware.memory_bytes
            rows.append(
                (run.source, totals[0] - slopes @ _MEMORY_PRIOR, slopes, limit_bytes, 0 if peak_gib else 1 - 2 * fits)
            )
        return cls(*map(np.array, zip(*rows, strict=True)))

    def fit(self, left_out: str | None = None) -> MemoryConstants:
        from scipy.optimize import minimize

        weights = weights_by_source(self.sources, _MOST_INDEPENDENT_ROWS) * (self.sources != left_out)

        def loss(logs: np.ndarray) -> float:
            constants = MemoryConstants(*(np.exp(logs) * _MEMORY_PRIOR))
            limits = self.limit_bytes * np.where(self.outcome, constants.usable_share, 1)
            excess = np.log((self.base + self.slopes @ constants) / limits) / _MEMORY_SPREAD
            # A verdict costs at most a bounded amount: some runs failed for reasons that no column shows.
            verdicts = -np.log(0.02 + 0.98 / (1 + np.exp(-np.clip(self.outcome * excess, -50, 50))))
            rows = np.where(self.outcome, verdicts, np.sqrt(1 + excess**2))
            return weights @ rows + np.sum((logs / _MEMORY_PRIOR_SPREADS) ** 2) / 2

        bounds = [
            (None, -np.log(_MEMORY_PRIOR.usable_share) if name == "usable_share" else None)
            for name in MemoryConstants._fields
        ]
        logs = minimize(loss, np.zeros(len(_MEMORY_PRIOR)), bounds=bounds).x
        return MemoryConstants(*(np.exp(logs) * _MEMORY_PRIOR).tolist())


class TimedRows:
    """The runs that have a measured speed."""

    def __init__(self, runs: Sequence[Run], memory: MemoryConstants) -> None:
        self.runs = [run for run in runs if run.measured.tokens_per_s_per_gpu]
        self.settled = [settle(run.described, memory) for run in self.runs]
        rates = np.array([run.measured.tokens_per_s_per_gpu for run in self.runs])
        self.seconds = np.array([settled.tokens_per_gpu for settled in self.settled]) / rates
        self.sources = np.array([run.source for run in self.runs])
        self.moe = np.array([bool(run.described.workload.shape.moe) for run in self.runs])

    def _work(self, rows: np.ndarray):
        return stacked([self.settled[row].work for row in np.flatnonzero(rows)])

    def fit(self, left_out: str | None = None) -> Constants:
        rows = self.sources != left_out
        return fit_constants(self._work(rows), self.seconds[rows], self.sources[rows], Constants())

    def log_errors(self, constants: Constants, rows: np.ndarray) -> np.ndarray:
        """log(predicted / measured tokens a second)."""
        return np.log(self.seconds[rows]) - log_seconds(self._work(rows), np.log(constants))

    def left_out(self) -> tuple[np.ndarray, dict[str, Constants]]:
        """Each row's log error under constants that were fitted without its source, and those constants."""
        errors, constants = (
            np.zeros(len(self.runs)),
            {source: self.fit(source) for source in dict.fromkeys(self.sources)},
        )
        for source, own in constants.items():
            errors[self.sources == source] = self.log_errors(own, self.sources == source)
        return errors, constants

    def calibrated(self, constants: dict[str, Constants], draws: int) -> dict[str, np.ndarray]:
        """For each source with enough dense rows: the log errors of the rest, after calibrating on a few at random."""
        random, errors = np.random.default_rng(0), {}
        for source, shared in constants.items():
            own, found = (self.sources == source) & ~self.moe, []
            for _ in range(draws * (own.sum() > CALIBRATION_ROWS)):
                drawn = np.isin(
                    np.arange(len(own)), random.choice(np.flatnonzero(own), CALIBRATION_ROWS, replace=False)
                )
                found.append(
                    self.log_errors(calibrate_constants(self._work(drawn), self.seconds[drawn], shared), own & ~drawn)
                )
            errors |= {source: np.concatenate(found)} if found else {}
        return errors


def spread_of(log_errors: np.ndarray, sources: np.ndarray) -> float:
    """The absolute log error that 80% stay within, with a large source weighing somewhat less than its rows."""
    order = np.argsort(np.abs(log_errors))
    weights = weights_by_source(sources)[order] ** 0.25
    return float(np.abs(log_errors)[order][np.searchsorted(np.cumsum(weights), 0.8 * weights.sum())])


def fit_all(runs: Sequence[Run]) -> dict:
    memory = MemoryRows.of(runs).fit()
    timed = TimedRows(runs, memory)
    errors, constants = timed.left_out()
    calibrated = timed.calibrated(constants, draws=10)
    calibrated_sources = np.concatenate([[source] * len(own) for source, own in calibrated.items()])
    spreads = {
        "dense": spread_of(errors[~timed.moe], timed.sources[~timed.moe]),
        "moe": spread_of(errors[timed.moe], timed.sources[timed.moe]),
        "calibrated": spread_of(np.concatenate(list(calibrated.values())), calibrated_sources),
    }
    extents = [extent(settled.workload, settled.layout) for settled in timed.settled]
    seen = {what: [bound(own[what] for own in extents) for bound in (min, max)] for what in extents[0]}
    seen["accelerators"] = sorted({run.described.hardware.accelerator.name for run in timed.runs})
    sections = {"time": timed.fit()._asdict(), "memory": memory._asdict(), "spreads": spreads}
    rounded = {name: {key: float(f"{value:.4g}") for key, value in own.items()} for name, own in sections.items()}
    return rounded | {"seen": seen}


if __name__ == "__main__":
    FITTED_FILE.write_text(json.dumps(fit_all(read_runs(PUBLISHED)), indent=2) + "\n")
    print(f"Wrote {FITTED_FILE}")
