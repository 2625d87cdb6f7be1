"""Fit the time constants to measured runs. The same solver serves the published fit and a user's calibration.

Each source of runs has its own software, so it gets its own departure from the shared constants, held back by a
prior. Differences within a source then shape the constants, and a source with many rows cannot outvote the others.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from forerun.plan.constants import Constants
from forerun.plan.kernels import Kernels
from forerun.plan.stack import Stack
from forerun.plan.timing import NO_HOST_TRAFFIC, Around, MicroBatch, Work, step_seconds
from forerun.plan.traffic import DataTraffic

Floats = NDArray[np.float64]

# Standard deviations of logarithms: of each constant about its prior, and of a source about the shared value.
_SPREADS = {
    "slowdown": (1e-6, 0.07),
    "matmul_efficiency": (0.03, 0.06),
    "power_exponent": (0.5, 0.1),
    "fp8_efficiency": (0.15, 0.12),
    "fp4_efficiency": (0.2, 0.1),
    "attention_efficiency": (0.25, 0.3),
    "ported_attention": (0.2, 0.1),
    "pointwise_passes": (0.25, 0.4),
    "composed_passes": (0.3, 0.2),
    "logit_passes": (0.3, 0.4),
    "tuned_fusion": (0.15, 0.1),
    "tensor_exposed": (0.2, 0.4),
    "tuned_overlap": (0.5, 0.1),
    "data_slowdown": (0.3, 0.4),
    "idle_rails": (0.7, 0.5),
    "early_sharding_slowdown": (1.0, 1.0),
    "bubble_factor": (0.15, 0.25),
}
_PRIOR, _SOURCE = np.array([_SPREADS.get(name, (0.5, 0.4)) for name in Constants._fields]).T
# In the shared fit, sources get less room than in a calibration, so that the constants explain their levels too.
_SHARED_FIT_ROOM = 0.6
_ROW_SPREAD = 0.05  # releases of one trainer differ by about as much
_MOST_INDEPENDENT_ROWS = 20  # of a source
_ITERATIONS = 25


def stacked(works: Sequence[Work]) -> Work:
    """Many rows' work as arrays."""
    kernels, stack = (np.array([work.micro_batch[index] for work in works]).T for index in range(2))
    micro_batch = MicroBatch(Kernels(*kernels), Stack(*stack), *np.array([work.micro_batch[2:] for work in works]).T)
    data = DataTraffic(*np.array([work.around.data for work in works]).T)
    return Work(micro_batch, Around(data, NO_HOST_TRAFFIC, *np.array([work.around[2:] for work in works]).T))


def log_seconds(work: Work, log_constants: Floats) -> Floats:
    """`log_constants` has a line for each constant, which holds one value or one for each row."""
    return np.log(sum(step_seconds(work, Constants(*np.exp(log_constants)))))  # type: ignore[no-any-return]


def fit_constants(work: Work, seconds: Floats, sources: Sequence[Any], prior: Constants) -> Constants:
    return _solve(work, seconds, sources, prior, _PRIOR, _SHARED_FIT_ROOM * _SOURCE)[0]


def calibrate_constants(work: Work, seconds: Floats, shared: Constants) -> Constants:
    """The constants of one more source."""
    return _solve(work, seconds, [0] * len(seconds), shared, np.full_like(_PRIOR, 1e-6), _SOURCE)[1][0]


def _solve(
    work: Work, seconds: Floats, sources: Sequence[Any], prior: Constants, prior_spreads: Floats, source_spreads: Floats
) -> tuple[Constants, list[Constants]]:
    """Damped Gauss-Newton on logarithms, reweighted so that a row far off pulls no harder than one a little off."""
    _, source_of_row, sizes = np.unique(sources, return_inverse=True, return_counts=True)
    row_weights = np.minimum(1, _MOST_INDEPENDENT_ROWS / sizes)[source_of_row] / _ROW_SPREAD**2
    start, target, count = np.log(prior), np.log(seconds), len(prior)
    shared, departures = np.zeros(count), np.zeros((len(sizes), count))
    for _ in range(_ITERATIONS):
        at = (start + shared + departures)[source_of_row].T
        predicted = log_seconds(work, at)
        slopes = np.array([log_seconds(work, at + 1e-5 * unit[:, None]) - predicted for unit in np.eye(count)]).T / 1e-5
        errors = target - predicted
        weights = row_weights / np.sqrt(1 + (errors / _ROW_SPREAD) ** 2)
        wanted = errors + (slopes * (at.T - start)).sum(1)
        # Each source's departure is solved for in terms of the shared values, which leaves one small system.
        matrix, right, own = np.diag(prior_spreads**-2.0), np.zeros(count), []
        for source in range(len(sizes)):
            rows = source_of_row == source
            weighted = slopes[rows].T * weights[rows]
            gram, pull = weighted @ slopes[rows], weighted @ wanted[rows]
            inverse = np.linalg.inv(gram + np.diag(source_spreads**-2.0))
            matrix, right = matrix + gram - gram @ inverse @ gram, right + pull - gram @ inverse @ pull
            own.append((inverse, gram, pull))
        best = np.linalg.solve(matrix, right)
        best_departures = np.array([inverse @ (pull - gram @ best) for inverse, gram, pull in own])
        shared += np.clip(0.5 * (best - shared), -0.3, 0.3)
        departures += np.clip(0.5 * (best_departures - departures), -0.3, 0.3)
    of_sources = [Constants(*np.exp(start + shared + departure).tolist()) for departure in departures]
    return Constants(*np.exp(start + shared).tolist()), of_sources
