"""L = E + A / N^alpha + B / D^beta, for N parameters and D tokens (arXiv 2203.15556), with a backtested interval."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import least_squares
from scipy.special import stdtrit

Floats = NDArray[np.float64]

FEWEST_RUNS = 4
# Free exponents extrapolate worse than one shared exponent, unless the runs fit the law closely. These are priors.
_USUAL_EXPONENT, _EXPONENT_SPREAD, _EXPONENT_GAP = 0.3, 0.5, 0.1
_INDEPENDENT_RUNS = 10  # the runs of a ladder miss the law together, so more of them are no more evidence
_USUAL_ERROR_PER_REACH, _USUAL_ERROR_WEIGHT = 0.003, 2
_MOST_BACKTESTS, _SAME_SIZE = 3, 1.2
UNRELIABLE_ERROR = 0.05


class Run(NamedTuple):
    params: float
    tokens: float
    loss: float


@dataclass(frozen=True)
class ScalingLaw:
    floor: float  # E
    size_term: float  # A / N^alpha, at `params`
    data_term: float  # B / D^beta, at `tokens`
    alpha: float
    beta: float
    params: float
    tokens: float

    def loss(self, params: ArrayLike, tokens: ArrayLike) -> Floats:
        by_size = self.size_term * (np.asarray(params, float) / self.params) ** -self.alpha
        by_data = self.data_term * (np.asarray(tokens, float) / self.tokens) ** -self.beta
        return np.asarray(self.floor + by_size + by_data)


def fit_scaling_law(runs: Sequence[Run]) -> ScalingLaw:
    """A robust fit of the log loss, in which the runs with the lowest losses count most."""
    params, tokens, losses = np.array(runs, float).T
    weights = (losses.min() / losses) ** 2
    weights /= weights.mean()

    def law(logs: Floats) -> ScalingLaw:
        floor, size_term, data_term, alpha, beta = np.exp(logs).tolist()
        return ScalingLaw(floor, size_term, data_term, alpha, beta, params.max(), tokens.max())

    def errors(logs: Floats) -> Floats:
        return np.asarray(np.log(law(logs).loss(params, tokens) / losses))

    def residuals(logs: Floats, scatter: float) -> Floats:
        scaled = errors(logs) / scatter
        robust = scaled * np.sqrt(2 * weights / (1 + np.sqrt(1 + scaled**2)))  # pseudo-Huber
        exponent = (logs[3] + logs[4]) / 2 - math.log(_USUAL_EXPONENT)
        # The last prior only decides between terms that the runs cannot tell apart.
        priors = [(logs[3] - logs[4]) / _EXPONENT_GAP, exponent / _EXPONENT_SPREAD, (logs[1] - logs[2]) / 5]
        return np.concatenate([robust * min(1, _INDEPENDENT_RUNS / len(runs)) ** 0.5, priors])

    least = losses.min()
    logs, scatter = np.log([0.6 * least, 0.2 * least, 0.2 * least, _USUAL_EXPONENT, _USUAL_EXPONENT]), 0.01
    bounds = logs - [12, 12, 12, 3, 3], logs + np.array([3, 3, 3, 2, 2])
    for _ in range(3):
        logs = least_squares(residuals, logs, bounds=bounds, args=(scatter,)).x
        scatter = max(float(np.average(errors(logs) ** 2, weights=weights)) ** 0.5, 1e-3 / len(runs))
    return law(logs)


class Prediction(NamedTuple):
    loss: float
    low: float  # with `high`, an 80% prediction interval
    high: float
    doubts: list[str]  # why it is unreliable, if it is


def prediction(loss: float, deviation: float, degrees: float, doubts: list[str]) -> Prediction:
    """`deviation` is that of the log loss, estimated with this many degrees of freedom."""
    factor = math.exp(min(float(stdtrit(degrees, 0.9)) * deviation, 3))
    return Prediction(loss, loss / factor, loss * factor, doubts)


def _reach(runs: Sequence[Run], params: float, tokens: float) -> float:
    """How far the run is from the nearest known one, as the sum of the logarithms of both ratios, plus one."""
    return 1 + min(abs(math.log(params / run.params)) + abs(math.log(tokens / run.tokens)) for run in runs)


def _spans(values: Sequence[float]) -> bool:
    return max(values) > _SAME_SIZE * min(values)


class Ladder:
    """Known runs. Predicting their largest models from the smaller ones gives the error of a prediction."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs, self.law = runs, fit_scaling_law(runs)
        self.backtests: list[list[tuple[float, float]]] = []  # the log error and the reach of each held-out run
        size = (lambda run: run.params) if _spans([run.params for run in runs]) else (lambda run: run.tokens)
        known = list(runs)
        while len(self.backtests) < _MOST_BACKTESTS:
            largest = max(map(size, known))
            known = [run for run in known if size(run) * _SAME_SIZE < largest]
            if len(known) < FEWEST_RUNS - 1 or not _spans(list(map(size, known))):
                break
            law, held_out = fit_scaling_law(known), (run for run in runs if size(run) * _SAME_SIZE >= largest)
            self.backtests.append(
                [(math.log(law.loss(*run[:2]) / run.loss), _reach(known, *run[:2])) for run in held_out]
            )

    def predict(self, params: float, tokens: float) -> Prediction:
        # The median is not moved by one run that diverged. It is 0.674 standard deviations.
        rates = [np.median([abs(error) / reach for error, reach in one]) / 0.674 for one in self.backtests]
        weights = [_USUAL_ERROR_WEIGHT, *(2.0**-number for number in range(len(rates)))]
        rate = float(np.average(np.square([_USUAL_ERROR_PER_REACH, *rates]), weights=weights)) ** 0.5
        doubts, deviation = [], rate * _reach(self.runs, params, tokens)
        if not self.backtests:
            doubts.append("There are too few sizes to backtest the fit. Add runs of a third size.")
        elif (missed := float(np.median([abs(error) for error, _ in self.backtests[0]]))) > UNRELIABLE_ERROR:
            doubts.append(f"Predicted from the smaller runs, the largest were missed by {missed:.0%}.")
        for name, wanted, values in (
            ("number of parameters", params, [run.params for run in self.runs]),
            ("number of tokens", tokens, [run.tokens for run in self.runs]),
            ("tokens per parameter", tokens / params, [run.tokens / run.params for run in self.runs]),
        ):
            if not _spans(values) and (distance := abs(math.log(wanted / values[0]))) > math.log(2):
                doubts.append(f"All the known runs have the same {name}, so the effect of another is assumed.")
                deviation = math.hypot(deviation, 0.03 * distance)
        return prediction(float(self.law.loss(params, tokens)), deviation, 2 + sum(weights), doubts)
