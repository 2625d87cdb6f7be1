"""The `train` command: prepare the dataset, resolve the job, run the ranks and write the report."""

import json
import shutil
import time
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any, Protocol

from forerun.arch.presets import expand_model
from forerun.core.errors import InputError, RunFailedError
from forerun.core.files import folder_written_whole, write_atomically
from forerun.core.hub import weights_folder
from forerun.core.weights_checksum import checked_weights, fingerprint_weights
from forerun.data import PreparedDataset
from forerun.data.examples import examples_of
from forerun.inference.model_formats import Checkpoint
from forerun.job.resolved import ResolvedJob
from forerun.job.schema import Job
from forerun.model.hf import find_weights
from forerun.plan.calibration.record import Calibration
from forerun.plan.resolve.defaults import has_chosen_length, length_tokens
from forerun.plan.resolve.fine_tuning import check_has_weights
from forerun.plan.resolve.resolver import check_context
from forerun.plan.resolve.sft import sized_for
from forerun.report.data_page import REPORTED_EXAMPLES
from forerun.report.run_page import write_run_page
from forerun.report.wording import describe_worse
from forerun.runs.events import RunResult
from forerun.runs.folder import RunFolder, write_record
from forerun.runs.forecast import Forecast, frozen_forecast
from forerun.runs.listener import Listener
from forerun.runs.origin import source_dtype
from forerun.runs.samples import Samples
from forerun.train.device import find_machine, peak_of_job, reset_gpu_memory
from forerun.train.launch.branch import start_branch, steps_of_branch
from forerun.train.launch.checkpoint_models import with_exported_checkpoints
from forerun.train.launch.dataset import (
    dataset_of_run,
    prepare_dataset,
    source_lines,
    with_teachers_tokenizer,
    write_validation,
)
from forerun.train.launch.diloco_rendezvous import Rendezvous, with_worker_name
from forerun.train.launch.frozen_forecast import ForecastWatcher, freeze_forecast, with_chosen_values
from forerun.train.launch.preflight import (
    Preflight,
    check_before_preparing,
    check_teacher_suits,
    check_vocab,
    plan_lines,
)
from forerun.train.launch.restarts import Launch, record_job, train_and_export
from forerun.train.launch.resume import (
    alone_after_diloco,
    changes_since_last_start,
    check_can_resume,
    finishes_so_far,
    resumed_job,
    summary_if_finished,
)
from forerun.train.launch.sample_prompts import record_prompts
from forerun.train.launch.startup_messages import startup_messages
from forerun.train.launch.summary import summarize
from forerun.train.launch.torchrun import Torchrun
from forerun.train.metrics.mlflow import MlflowUploader, tracking_store
from forerun.train.metrics.tracking import tracked
from forerun.train.metrics.wandb import WandbUploader, report_missing_login

# Under torchrun, the previous rank 0 may still be exiting after a restart.
_TORCHRUN_LOCK_SECONDS = 30


class Slicer(Protocol):
    """Shortens a run into a rehearsal."""

    def slice_of(self, job: ResolvedJob, preflight: Preflight) -> ResolvedJob: ...


def train_in(
    run: RunFolder,
    given: Job,
    calibration: Calibration,
    listener: Listener,
    started: float,
    slicer: Slicer | None = None,
    *,
    origin: Checkpoint | None = None,
    forecast: Forecast | None = None,
    is_trial: bool = False,
) -> dict[str, Any]:
    """Returns the summary, which is empty on torchrun's ranks other than the first.

    A run with an `origin` branches from it. A trial writes no model or report, and returns only its validation.
    """
    reset_gpu_memory()
    torchrun = Torchrun.find()
    if torchrun and torchrun.rank > 0:
        torchrun.follow()
        return {}
    try:
        if origin:
            given = start_branch(origin, run, given, listener)
        with run.claimed(_TORCHRUN_LOCK_SECONDS if torchrun else 0):
            if slicer and run.has_started() and not run.identity().rehearsal:
                raise InputError(
                    f"{run.path} holds a run. Choose another --out; `plan --calibration` can use that one."
                )
            if run.identity().rehearsal and not slicer:
                raise InputError(f"{run.path} holds a rehearsal. Choose another --out, and give it as --calibration.")
            resuming = run.has_started() and not slicer
            given = with_exported_checkpoints(given, run.initial_models, resuming, listener)
            given = with_chosen_values(given, forecast) if forecast and not resuming else given
            setup = _RunSetup(run, given, listener, torchrun, resuming, forecast, is_trial)
            launch = setup.launch(calibration, slicer)
            if not isinstance(launch, Launch):
                return launch
            if expected := frozen_forecast(run):
                listener = ForecastWatcher(listener, run, launch.job.train, expected)
            with tracked(listener) as tracker:
                if setup.mlflow_store:
                    tracker.uploaders.append(MlflowUploader(run, setup.mlflow_store, listener))
                if launch.job.train.wandb:
                    tracker.uploaders.append(WandbUploader(run, launch.job.train.wandb, listener))
                start_up_seconds = time.perf_counter() - started - setup.prepare_seconds
                seconds = {"start_up": start_up_seconds, "prepare": setup.prepare_seconds}
                launch = replace(launch, listener=tracker)
                try:
                    result = train_and_export(launch, seconds, setup.changes)
                except RunFailedError:
                    with suppress(OSError, InputError):  # the disk may be full, or no step taken
                        write_run_page([run], run.report_file)
                    raise
                if is_trial:
                    shutil.rmtree(run.checkpoints, ignore_errors=True)
                    return result.model_dump()
                tracker.summary = _write_summary_and_report(launch, result)
            return tracker.summary
    finally:
        if torchrun:
            torchrun.release_other_ranks()


class _RunSetup:
    """Prepares the dataset, resolves the job and records it, in the process that holds the run folder."""

    def __init__(
        self,
        run: RunFolder,
        given: Job,
        listener: Listener,
        torchrun: Torchrun | None,
        resuming: bool,
        forecast: Forecast | None,
        is_trial: bool,
    ) -> None:
        self._run, self._given, self._listener, self._torchrun = run, given, listener, torchrun
        self._resuming, self._forecast, self._is_trial = resuming, forecast, is_trial
        self._rendezvous: Rendezvous | None = None
        self.changes: list[str] = []  # to the job, since the last start

    def launch(self, calibration: Calibration, slicer: Slicer | None) -> Launch | dict[str, Any]:
        """Returns the summary instead if the run is already finished."""
        run, listener, job = self._run, self._listener, self._job()
        machine = find_machine(self._torchrun.devices if self._torchrun else None).with_gpus(job.cluster.gpus)
        check_before_preparing(job, machine)
        self.mlflow_store = None if slicer else tracking_store(job.train.mlflow)
        if job.train.wandb and not slicer:
            report_missing_login(run, listener)
        preparing = time.perf_counter()
        prepared = self._dataset(job)
        self.prepare_seconds = time.perf_counter() - preparing

        listener.stage("Measuring the machine")
        job, text = sized_for(job, prepared)
        check_has_weights(job)
        preflight = Preflight(machine, text, calibration, self._given.fabric)
        resolved = preflight.resolved(job)
        if self._resuming and not resolved.diloco and run.rounds_file.exists():
            resolved = alone_after_diloco(run, resolved, length_tokens(job.train, text))
        if (branch := run.identity().branch) and (tokens := length_tokens(job.train, text)):
            train = resolved.train.model_copy(update={"steps": steps_of_branch(branch, resolved.train, tokens)})
            resolved = resolved.model_copy(update={"train": train})
        if self._resuming and (summary := summary_if_finished(run, resolved)):
            key = "tokens" if resolved.shared_tokens else "steps"
            listener.say(f"{run.path} is finished. To train further, raise train.{key}.")
            return summary
        if self._resuming:
            check_can_resume(run, resolved)
        if slicer:
            resolved, self._rendezvous = slicer.slice_of(resolved, preflight), None
        return self._record(job, resolved, prepared, preflight)

    def _job(self) -> Job:
        """The job, completed with the keys that the run or the DiLoCo store has already fixed."""
        run, given = self._run, self._given
        if self._resuming:
            job = resumed_job(run, given, self._listener)
        else:
            job = with_teachers_tokenizer(given.model_copy(update={"model": expand_model(given.model)}))
        check_context(given)
        if given.diloco.model_fields_set and job.diloco.store is None:
            raise InputError("[diloco] needs diloco.store: a folder or an s3:// URL that all workers can reach.")
        if job.diloco.store:
            job = with_worker_name(job, run)
        if job.diloco.store and not self._resuming:
            self._rendezvous = Rendezvous.begin(run, job.diloco, self._listener)
            job = self._rendezvous.complete_job(job)
        return job

    def _dataset(self, job: Job) -> PreparedDataset:
        if self._resuming:
            prepared = dataset_of_run(self._run, job.data, job.model.vocab or 0, self._listener)
            for line in source_lines(prepared):
                self._listener.say(line)
            return prepared
        from_store = bool(self._rendezvous and self._rendezvous.shared_config)
        prepared = prepare_dataset(job.data, job.model, self._run.data, self._listener, tokenizer_is_fixed=from_store)
        check_vocab(job, prepared, explicit=bool(self._given.model.vocab or self._given.model.weights))
        return prepared

    def _record(self, job: Job, resolved: ResolvedJob, prepared: PreparedDataset, preflight: Preflight) -> Launch:
        """Check the job, and record it with its plan."""
        run, machine, plan, diloco = self._run, preflight.machine, preflight.checked_plan(resolved), None
        if resolved.train.teacher:
            check_teacher_suits(resolved.train.teacher, prepared.tokenizer, resolved.train.seq_len)
        if resolved.diloco:
            rendezvous = self._rendezvous or Rendezvous.begin(run, resolved.diloco, self._listener)
            resolved, diloco = rendezvous.join(job, resolved, preflight.resolved, prepared)
            plan = preflight.checked_plan(resolved)
            diloco.state_on_disk = plan.disk_gib["outer_state"] > 0
        changed = changes_since_last_start(run, resolved) if self._resuming else {}
        if not self._resuming:
            _record_origin(run, resolved, prepared)
        is_new = not self._resuming or bool(run.identity().branch and not run.plan_file.exists())
        if is_new:
            write_record(plan, run.plan_file)
        identity, finishes = run.identity(), finishes_so_far(run) if self._resuming else []
        is_chosen = identity.has_chosen_length if self._resuming else has_chosen_length(job) and not identity.rehearsal
        is_chosen = is_chosen and not resolved.diloco and "train.steps" not in changed
        record_job(run, resolved, finishes=finishes, has_chosen_length=is_chosen)
        if not (self._resuming and run.validation_file.exists()) or "train.validation_bytes" in changed:
            write_validation(run, prepared, resolved.train.validation_bytes)
        if not self._resuming:
            freeze_forecast(run, self._forecast, self._listener)
        elif self._forecast and not run.forecast_file.exists():
            self._listener.say("The forecast is not used, since the run has started without one.")
        if not (self._is_trial or (self._resuming and Samples.of(run).prompts)):
            record_prompts(run, prepared.tokenizer, resolved.shape.context)
        # Local CPU ranks share the threads whose peak was measured.
        peak = peak_of_job(machine, resolved).times(
            resolved.layout.ranks if self._torchrun or machine.kind == "cuda" else 1
        )
        launch = Launch(run, resolved, prepared, machine, peak, self._listener, self._torchrun, diloco, self._is_trial)
        for line in chain(
            startup_messages(launch, self._given, resolved.epoch_tokens or 1, self._resuming),
            plan_lines(plan) if is_new else (),
        ):
            self._listener.say(line)
        self.changes = list(changed.values())
        return launch


def _write_summary_and_report(launch: Launch, result: RunResult) -> dict[str, Any]:
    run, summary = launch.run, summarize(launch, result)
    for warning in filter(None, (describe_worse(summary), summary["samples_note"])):
        launch.listener.say(warning)
    launch.listener.stage("Writing the report")
    write_atomically(run.summary_file, json.dumps(summary, indent=2) + "\n")
    write_run_page([run], run.report_file)
    return summary


def _record_origin(run: RunFolder, job: ResolvedJob, prepared: PreparedDataset) -> None:
    if job.weights:
        find_weights(job.shape, checked_weights(weights_folder(job.weights)))
    with folder_written_whole(run.tokenizer) as folder:
        prepared.tokenizer.save(folder)
    write_atomically(run.examples_file, json.dumps(examples_of(prepared, *REPORTED_EXAMPLES)))
    run.update_identity(
        data_fingerprint=prepared.fingerprint,
        tokenizer_fingerprint=prepared.tokenizer.fingerprint,
        weights_fingerprint=fingerprint_weights(job.weights) if job.weights else None,
        source_dtype=source_dtype(weights_folder(job.weights)) if job.weights else None,
    )
