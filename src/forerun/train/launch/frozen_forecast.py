"""Freeze a run's forecast before its first step, and warn when the run departs from it."""

from collections.abc import Mapping

from forerun.core.errors import InputError
from forerun.job.load import differences, validate_job, with_settings
from forerun.job.resolved import ResolvedTrain
from forerun.job.schema import LENGTH_KEYS, Job
from forerun.report.wording import describe_departure, describe_interval
from forerun.runs.folder import RunFolder, write_record
from forerun.runs.forecast import ExpectedLoss, Forecast, settings_of_run
from forerun.runs.listener import ForwardingListener, Listener
from forerun.runs.metrics import StepRecord, read_steps

_MAX_SHOWN_CHANGES = 4


def with_chosen_values(job: Job, forecast: Forecast) -> Job:
    """Forerun might choose other values now, on another machine or from another measured speed."""
    table = job.model_dump(exclude_unset=True, exclude_none=True)
    given = {f"{section}.{key}" for section in ("model", "train") for key in table.get(section, ())}
    if given & {f"train.{key}" for key in LENGTH_KEYS}:
        given.add("train.steps")
    if job.model.like or job.model.weights:
        given.add("model.hidden")
    chosen = {key: value for key, value in forecast.chosen.items() if key not in given}
    return validate_job(with_settings(table, chosen), "the forecast")


def describe_changes(changed: Mapping[str, tuple[object, object]]) -> str:
    shown = list(changed.items())[:_MAX_SHOWN_CHANGES]
    return "; ".join(f"{key} was {old}, and is now {new}" for key, (old, new) in shown)


def freeze_forecast(run: RunFolder, forecast: Forecast | None, listener: Listener) -> None:
    run.forecast_file.unlink(missing_ok=True)
    if forecast is None:
        return
    settings = settings_of_run(run)
    expected = min(forecast.jobs.values(), key=lambda one: len(differences(one.settings, settings)))
    if changed := differences(expected.settings, settings):
        raise InputError(
            f"The forecast is for another job: {describe_changes(changed)}. Undo that, or leave out --forecast."
        )
    write_record(expected, run.forecast_file)
    listener.say(
        f"Forecast: a final validation loss of {describe_interval(expected.val_loss, expected.val_loss_range)}."
    )


class ForecastWatcher(ForwardingListener):
    """Warns once, when the run is projected to end outside the interval."""

    def __init__(self, listener: Listener, run: RunFolder, train: ResolvedTrain, expected: ExpectedLoss) -> None:
        super().__init__(listener)
        self._train, self._expected, self._has_warned = train, expected, False
        self._losses = {one.step: one.val_loss for one in read_steps(run.metrics_file) if one.val_loss is not None}

    def step(self, record: StepRecord, last_step: int, mfu: float) -> None:
        super().step(record, last_step, mfu)
        if record.val_loss is None or self._has_warned or record.step >= last_step:
            return
        from forerun.plan.forecast.projection import project_final_loss

        self._losses[record.step] = record.val_loss
        known = sorted(point for point in self._losses.items() if point[0] <= record.step)
        projected = project_final_loss(self._train, known)
        if warning := describe_departure(self._expected.val_loss_range, known, projected and projected[:3]):
            self._has_warned = True
            self.say(f"Step {record.step:,}: {warning}")
