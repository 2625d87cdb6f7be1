"""The plots of a run's page. Runs are told apart by colour, which the page's tables repeat."""

from collections.abc import Iterator
from itertools import cycle
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter
from numpy.typing import NDArray

from forerun.report.page import COLOURS, inline_image, new_plot, plot_text
from forerun.report.run_results import is_share, loss_unit, metric_label, metric_unit
from forerun.report.run_view import RunView
from forerun.report.units import compact, duration
from forerun.runs.rounds import RoundRecord

_MOST_POINTS = 200
LEADING_PLOTS = 2  # the loss and the learning rate, which come before the samples


def run_plots(runs: list[RunView]) -> Iterator[tuple[str, str]]:
    units = dict.fromkeys(loss_unit(run.figures) for run in runs)
    yield "Loss", inline_image(_with_validation(runs, "loss", " or ".join(units)))
    yield "Learning rate", inline_image(_learning_rate(runs))
    for metric, run in {name: one for one in runs for name in one.metric_names}.items():
        yield metric_label(metric), inline_image(_with_validation(runs, metric, metric_unit(metric, run.figures)))
    yield "Throughput", inline_image(_curves(runs, "tokens_per_s", "tokens / s"))
    yield "Time by phase", inline_image(_phases(runs))
    yield "Gradient norm", inline_image(_curves(runs, "grad_norm", "before clipping"))
    if any(run.expert_load for run in runs):
        yield "Expert imbalance", inline_image(_curves(runs, "expert_imbalance", "busiest expert / mean, worst layer"))
    for run in runs:
        if run.expert_load:
            yield (
                "Expert load" + (f": {run.name}" if len(runs) > 1 else ""),
                inline_image(_expert_load(run.expert_load)),
            )
        if run.rounds:
            of_run = f": {run.name}" if len(runs) > 1 else ""
            yield f"Workers in each round{of_run}", inline_image(_attendance(run.rounds))
            yield f"Synchronization{of_run}", inline_image(_exchanges(run.rounds, run.colour))


def _thinned(points: NDArray[np.float64]) -> NDArray[np.float64]:
    """Average consecutive steps, so that the page stays small for any length of run."""
    return np.array([part.mean(0) for part in np.array_split(points, min(len(points), _MOST_POINTS))])


def _curves(runs: list[RunView], curve: str, y_label: str, from_zero: bool = True) -> Axes:
    axes = new_plot("tokens", y_label)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda tokens, _: compact(tokens)))
    axes.xaxis.set_major_locator(MaxNLocator(6))
    for run in runs:
        if curve in run.curves:
            points = _thinned(run.curves[curve])
            label = " " + plot_text(run.name) if len(runs) > 1 else "training"
            axes.plot(*points.T, color=run.colour, linewidth=1.4, marker="." if len(points) < 20 else "", label=label)
    if from_zero:
        axes.set_ylim(0, axes.get_ylim()[1] * 1.08)
    axes.set_xlim(left=0)
    return axes


def _with_validation(runs: list[RunView], curve: str, y_label: str) -> Axes:
    axes = _curves(runs, curve, fill(y_label, 32), from_zero=False)
    for run in (validated := [run for run in runs if f"val_{curve}" in run.curves]):
        label = "validation" if run is validated[-1] else None
        points = run.curves[f"val_{curve}"]
        axes.plot(*points.T, "o", color=run.colour, markerfacecolor="white", label=label, clip_on=False, zorder=3)
    for run in runs if curve == "loss" else ():
        _draw_expected_losses(axes, run, is_labelled=len(runs) == 1)
    # The training curve has set the limits, and may be absent or end before the last validation.
    axes.autoscale(axis="x")
    axes.set_xlim(left=0)
    if is_share(curve):
        axes.set_ylim(-0.03, 1.03)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    if axes.lines:
        axes.legend(frameon=False)
    return axes


def _draw_expected_losses(axes: Axes, run: RunView, is_labelled: bool) -> None:
    """Draw the forecast's interval across the plot, and the projection at the step where the run will end."""
    forecast, projected = run.figures.get("forecast"), run.figures["projected"]
    if not (forecast or projected) or "train.steps" not in run.settings:
        return
    end = run.figures["tokens"] * run.settings["train.steps"] / run.figures["steps"]
    if forecast:
        colour, label = (COLOURS[1], "forecast of the final loss") if is_labelled else (run.colour, None)
        axes.fill_between([0, end], *forecast["val_loss_range"], color=colour, alpha=0.18, linewidth=0)
        axes.plot([0, end], [forecast["val_loss"]] * 2, "--", color=colour, linewidth=1, label=label)
    if projected:
        axes.vlines(end, *projected[1:], color=run.colour)
        axes.plot(end, projected[0], "D", color=run.colour, markersize=4, label="projected" if is_labelled else None)


def _learning_rate(runs: list[RunView]) -> Axes:
    axes = _curves(runs, "lr", "learning rate")
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda lr, _: f"{lr:.1e}" if lr else "0"))
    return axes


def _phases(runs: list[RunView]) -> Axes:
    phases = list(dict.fromkeys(phase for run in runs for phase in run.figures["phase_seconds"]))
    axes = new_plot("seconds", height_inches=max(3.1, 0.16 * len(phases) * len(runs) + 0.6))
    thickness = 0.8 / len(runs)
    for index, run in enumerate(runs):
        seconds = [run.figures["phase_seconds"].get(phase, 0.0) for phase in phases]
        offsets = np.arange(len(phases)) + (index - (len(runs) - 1) / 2) * thickness
        bars = axes.barh(offsets, seconds, thickness, color=run.colour)
        labels = [f" {duration(part)}, {part / run.figures['seconds']:.0%}" for part in seconds]
        axes.bar_label(bars, labels, fontsize=8)
    axes.set_yticks(range(len(phases)), [phase.replace("_", " ") for phase in phases])
    axes.invert_yaxis()
    axes.margins(x=0.3)
    axes.grid(visible=False, axis="y")
    return axes


def _by_round(rounds: list[RoundRecord], amounts: list[float]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return bin edges and sums. Fragments are summed per round, and a long run has several rounds per bin."""
    first, last = min(one.round for one in rounds), max(one.round for one in rounds)
    width = -(-(last - first + 1) // _MOST_POINTS)
    edges = np.arange(first, last + width + 1, width) - 0.5
    return edges, np.histogram([one.round for one in rounds], edges, weights=amounts)[0] / width


def _attendance(rounds: list[RoundRecord]) -> Axes:
    axes = new_plot("round", "tokens behind the deltas")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    names = list(dict.fromkeys(name for one in rounds for name in one.workers))
    fragments = 1 + max(one.fragment or 0 for one in rounds)
    below: Any = 0
    for name, colour in zip(names, cycle(COLOURS)):
        edges, tokens = _by_round(
            rounds, [one.workers.get(name, 0) / (1 if one.fragment is None else fragments) for one in rounds]
        )
        axes.stairs(below + tokens, edges, baseline=below, fill=True, color=colour, label=" " + plot_text(name[:30]))
        below = below + tokens
    if 0 < len(names) <= len(COLOURS):
        axes.figure.legend(frameon=False, loc="outside upper center", ncols=min(4, len(names)))
    return axes


def _exchanges(rounds: list[RoundRecord], colour: str) -> Axes:
    axes = new_plot("round", "seconds, including waits for other workers")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    edges, seconds = _by_round(rounds, [one.seconds for one in rounds])
    axes.stairs(seconds, edges, fill=True, color=colour)
    return axes


def _expert_load(counts_le: list[list[int]]) -> Axes:
    counts = np.array(counts_le)
    axes = new_plot("expert", "MoE layer")
    axes.grid(visible=False)
    shares = counts / counts.mean(1, keepdims=True)
    image = axes.imshow(shares, cmap="RdBu_r", vmin=0, vmax=2, aspect="auto", interpolation="nearest", origin="lower")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.figure.colorbar(image, ax=axes, label="tokens / even share, latest step", extend="max")
    return axes
