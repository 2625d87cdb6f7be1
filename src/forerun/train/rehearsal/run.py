"""`rehearse`: run a few steps of the real job, and correct its plan by the measurements.

A rehearsal is an ordinary short run with the job's model, batch, layout and dataset, so it hits the same problems.
"""

import math
import shutil
import uuid
from contextlib import suppress
from typing import Any

from forerun.core.errors import InputError
from forerun.diloco.backends import backend_at
from forerun.job.resolved import ResolvedJob
from forerun.job.schema import Job
from forerun.job.section import parse_seconds
from forerun.plan.calibration.record import FILE_NAME, Calibration
from forerun.plan.calibration.sources import calibration_of_run
from forerun.plan.predict import predict
from forerun.runs.folder import RunFolder
from forerun.runs.listener import Listener
from forerun.runs.rounds import read_rounds
from forerun.train.launch.driver import train_in
from forerun.train.launch.preflight import Preflight

_SHARE_OF_JOB, _SHORTEST_SECONDS, _LONGEST_SECONDS = 0.1, 15, 300
_FEWEST_STEPS = 4


class Rehearsal:
    def __init__(self, run: RunFolder, steps: int | None) -> None:
        self._run, self._steps = run, steps
        self._earlier_prepare_seconds = 0.0
        self._whole: tuple[ResolvedJob, Preflight] | None = None
        self._scratch_store: str | None = None

    def _clear(self) -> None:
        """Delete an earlier rehearsal, except its prepared dataset."""
        run = self._run
        with suppress(InputError):
            if earlier := Calibration.read(run.path / FILE_NAME).run:
                self._earlier_prepare_seconds = earlier.fixed_seconds["prepare"]
        if run.identity().rehearsal:
            for path in (*run.results(), run.path / FILE_NAME):
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        run.update_identity(rehearsal=True, exported_step=None)

    def slice_of(self, job: ResolvedJob, preflight: Preflight) -> ResolvedJob:
        self._whole, train, plan = (job, preflight), job.train, preflight.checked_plan(job)
        self._clear()
        seconds = min(max(_SHARE_OF_JOB * plan.seconds, _SHORTEST_SECONDS), _LONGEST_SECONDS)
        steps = min(self._steps or max(_FEWEST_STEPS, math.ceil(seconds / plan.step_seconds)), max(2, train.steps))
        every = train.checkpoint_every
        saves_midway = every < train.steps if isinstance(every, int) else parse_seconds(every) < plan.seconds
        short = {
            "steps": steps,
            "warmup_steps": min(train.warmup_steps, steps // 5),
            "checkpoint_every": steps // 2 + 1 if saves_midway else steps,
            "keep_every": None,
            "validate_every": 0,
            "tensorboard": False,
            "wandb": False,
        }
        diloco = job.diloco
        if diloco:
            # Use a location next to the real store, to measure the same link without writing into it.
            self._scratch_store = f"{diloco.store}/.rehearsal-{uuid.uuid4().hex}"
            inner_steps = max(diloco.fragments, min(diloco.inner_steps, math.ceil(steps / 2)))
            diloco = diloco.model_copy(update={"store": self._scratch_store, "workers": 1, "inner_steps": inner_steps})
        return job.model_copy(update={"train": train.model_copy(update=short), "diloco": diloco, "shared_tokens": None})

    def clean_up(self) -> None:
        if self._scratch_store:
            store, _, name = self._scratch_store.rpartition("/")
            with suppress(Exception):  # the store may be what failed
                backend_at(store).delete(name)

    def result(self, summary: dict[str, Any], started_from: Calibration) -> dict[str, Any]:
        assert self._whole is not None
        (job, preflight), run = self._whole, self._run
        hardware = preflight.hardware(job)
        measured = calibration_of_run(run, hardware, started_from)
        assert measured.run is not None
        # A cached dataset took no time now, but the real run will have to prepare it again.
        fixed = measured.run.fixed_seconds
        fixed["prepare"] = max(fixed["prepare"], self._earlier_prepare_seconds)
        calibration = Calibration.merged([started_from, measured])
        calibration.save(run.path / FILE_NAME)
        plan, rounds = predict(job, hardware, calibration), read_rounds(run.rounds_file)
        before = predict(job, hardware, started_from)
        return {
            "run": str(run.path),
            "calibration": str(run.path / FILE_NAME),
            **{
                key: summary[key] for key in ("steps", "tokens", "tokens_per_s", "mfu", "val_loss", "peak_memory_bytes")
            },
            "checkpoint_seconds": plan.reliability.checkpoint_write_seconds,
            "sync_seconds": sum(one.seconds for one in rounds) / rounds[-1].round if rounds else 0.0,
            "offloaded_bytes": summary["offloaded_bytes"],
            "predicted_steps": plan.steps,
            "predicted_seconds": plan.seconds,
            "predicted_seconds_range": plan.seconds_range,
            "predicted_seconds_before": before.seconds,
            "predicted_cost": plan.cost,
            "predicted_peak_memory_bytes": round(plan.peak_mem_gib * 2**30),
            "plan": plan.model_dump(mode="json"),
        }


def rehearse_in(
    run: RunFolder, given: Job, steps: int | None, calibration: Calibration, listener: Listener, started: float
) -> dict[str, Any]:
    """Returns nothing on torchrun ranks other than rank 0."""
    if given.diloco.workers > 1 and not given.diloco.store:
        own_store = {"store": str(run.path.absolute() / ".store")}
        given = given.model_copy(update={"diloco": given.diloco.model_copy(update=own_store)})
    rehearsal = Rehearsal(run, steps)
    try:
        summary = train_in(run, given, calibration, listener, started, rehearsal)
    finally:
        rehearsal.clean_up()
    return summary and rehearsal.result(summary, calibration)
