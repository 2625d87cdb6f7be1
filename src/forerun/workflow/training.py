"""`train`: join text, job, ranks and report around a run folder."""

import importlib.util
import json
import math
import time
from contextlib import suppress
from functools import partial
from typing import Any

from forerun.data import Prepared
from forerun.job.errors import InputError, RunFailedError, missing_extra
from forerun.job.files import folder_written_whole, write_atomically
from forerun.job.hub import read_json_object, weights_folder
from forerun.job.layout import Layout
from forerun.job.like import spell_out
from forerun.job.load import differences, validate_job
from forerun.job.machine import Machine
from forerun.job.resolved import ResolvedJob, plain_precision
from forerun.job.schema import Job
from forerun.model.hf import find_weights
from forerun.report.run_page import write_run_page
from forerun.runs.checkpoints import checkpoint_steps
from forerun.runs.folder import RunFolder
from forerun.runs.listener import Listener
from forerun.train.device import find_machine, find_peak, peak_of_job
from forerun.train.torchrun import Torchrun
from forerun.train.trial import sustained_flops_per_s
from forerun.workflow.announcement import announcement
from forerun.workflow.attempts import Setting, train_and_export
from forerun.workflow.fitting import check_memory, outer_state_fits, workable_shapes
from forerun.workflow.joining import Joining, with_worker_name
from forerun.workflow.resume import continued_job, fingerprint_weights
from forerun.workflow.sizing import Text, precision_on, resolve
from forerun.workflow.summary import summarise
from forerun.workflow.text import prepare_text, text_of_run, write_validation

_EXPECTED_MFU = 0.3
_WITHOUT_EFFECT_ON_RESULT = (
    *(
        "layout.",
        "cluster.",
        "diloco.",
        "train.steps",
        "train.tokens",
        "train.micro_batch",
        "train.compile",
        "train.max_",
        "train.tensorboard",
    ),
    *("train.checkpoint_every", "train.keep_checkpoints", "train.validate_every"),
)
# Under torchrun, the rank 0 before a restart may still be on its way out.
_TORCHRUN_LOCK_SECONDS = 30


def train_in(run: RunFolder, given: Job, listener: Listener, started: float) -> dict[str, Any]:
    """The summary; nothing on torchrun's ranks other than the first."""
    torchrun = Torchrun.find()
    if torchrun and torchrun.rank > 0:
        torchrun.follow()
        return {}
    try:
        with run.claimed(_TORCHRUN_LOCK_SECONDS if torchrun else 0):
            return _lead(run, given, listener, started, torchrun)
    finally:
        if torchrun:
            torchrun.dismiss()


def _lead(run: RunFolder, given: Job, listener: Listener, started: float, torchrun: Torchrun | None) -> dict[str, Any]:
    machine, resuming = find_machine(torchrun.devices if torchrun else None), run.has_begun()
    job = (
        continued_job(run, given, listener) if resuming else given.model_copy(update={"model": spell_out(given.model)})
    )
    if (given.model.context or math.inf) < (given.train.seq_len or 0):
        raise InputError(f"model.context = {given.model.context} is less than train.seq_len = {given.train.seq_len}.")
    if given.diloco.model_fields_set and job.diloco.store is None:
        raise InputError("[diloco] needs diloco.store: a folder or an s3:// URL that all workers can reach.")
    job = with_worker_name(job, run) if job.diloco.store else job
    joining = Joining.begin(run, job, listener) if job.diloco.store and not resuming else None
    job = joining.admitted(job) if joining else job
    _check_before_preparing(job, machine)
    preparing = time.perf_counter()
    if resuming:
        prepared = text_of_run(run, job.data, job.model.vocab or 0, listener)
    else:
        prepared = prepare_text(job.data, job.model, run.data, listener)
        _check_vocab(job, prepared, explicit=bool(given.model.vocab or given.model.weights))
    prepare_seconds = time.perf_counter() - preparing

    listener.stage("Measuring the machine")
    sized = partial(_sized, text=Text(prepared.train_tokens, prepared.tokenizer.vocab_size), machine=machine)
    resolved, seat = sized(job), None
    if resuming and (summary := _summary_if_finished(run, resolved)):
        listener.say(
            f"{run.path} is finished. To train further, raise train.{'tokens' if resolved.shared_tokens else 'steps'}."
        )
        return summary
    if resuming:
        _check_can_go_on(run, resolved)
    check_memory(resolved, machine)
    if job.diloco.store:
        resolved, seat = (joining or Joining.begin(run, job, listener)).seat(job, resolved, sized, prepared)
        check_memory(resolved, machine)
        seat.state_on_disk = not outer_state_fits(resolved, machine)
    changes = _changes(run, resolved) if resuming else {}
    if not resuming:
        _record_origin(run, resolved, prepared)
    run.summary_file.unlink(missing_ok=True)
    run.update_identity(job=resolved.table())
    write_atomically(run.job_file, resolved.toml())
    write_validation(run, prepared, resolved.train.validation_bytes)
    # Local CPU ranks share the threads whose peak was measured.
    peaks = resolved.layout.ranks if torchrun or machine.kind == "cuda" else 1
    setting = Setting(
        run, resolved, prepared, machine, peak_of_job(machine, resolved).times(peaks), listener, torchrun, seat
    )
    for line in announcement(setting, given, resuming):
        listener.say(line)

    seconds = {"start_up": time.perf_counter() - started - prepare_seconds, "prepare": prepare_seconds}
    try:
        ending = train_and_export(setting, seconds, list(changes.values()))
    except RunFailedError:
        with suppress(OSError, InputError):  # the disk may be full, or no step taken
            write_run_page([run], run.report_file)
        raise
    summary = summarise(setting, ending)
    listener.stage("Writing the report")
    write_atomically(run.summary_file, json.dumps(summary, indent=2) + "\n")
    write_run_page([run], run.report_file)
    return summary


def _sized(job: Job, text: Text, machine: Machine) -> ResolvedJob:
    peak = find_peak(machine.kind, machine.name, plain_precision(precision_on(machine, job.train), job.train))
    resolved = resolve(job, text, machine, _EXPECTED_MFU * peak.flops_per_s)
    # A trial is worth its seconds only where a much slower machine would get another length.
    if machine.kind == "cpu" and resolve(job, text, machine, 0.05 * peak.flops_per_s) != resolved:
        alone = resolved.model_copy(
            update={"layout": Layout(recompute=job.layout.recompute, offload=job.layout.offload)}
        )
        check_memory(alone, machine)
        ranks_here = machine.devices.per_node if machine.devices.fixed else 1
        return resolve(job, text, machine, ranks_here * sustained_flops_per_s(alone))
    return resolved


def _check_before_preparing(job: Job, machine: Machine) -> None:
    """Preparing can take long, so what can be refused without the text is refused first."""
    workable_shapes(job, machine, job.model.vocab or 1024, seq_len=1)
    if job.train.max_cost and job.cluster.price_per_gpu_hour is None:
        raise InputError("train.max_cost needs cluster.price_per_gpu_hour.")
    if job.train.precision == "fp8" and not (machine.has_fp8 or job.train.fp8_emulate):
        raise InputError(
            f'train.precision = "fp8" needs a GPU with FP8 units (Ada, Hopper, MI300 or later), and this is '
            f'{machine.name}. Use "auto", or set train.fp8_emulate = true for the same rounding with no gain in speed.'
        )
    if job.train.precision == "fp8" and importlib.util.find_spec("torchao") is None:
        raise missing_extra("torchao", 'train.precision = "fp8"')
    if job.train.tensorboard and importlib.util.find_spec("tensorboard") is None:
        raise missing_extra("tensorboard", "train.tensorboard")


def _check_vocab(job: Job, prepared: Prepared, explicit: bool) -> None:
    if explicit and (job.model.vocab or 0) < prepared.tokenizer.vocab_size:
        raise InputError(
            f"The tokenizer has {prepared.tokenizer.vocab_size:,} tokens, more than model.vocab = {job.model.vocab:,}. "
            "Remove model.vocab, or use the model's own tokenizer."
        )


def _check_can_go_on(run: RunFolder, resolved: ResolvedJob) -> None:
    reached = max(checkpoint_steps(run), default=0)
    if run.model.exists() and not reached:
        raise InputError(
            f"{run.path} has no checkpoint to go on from. To train further, set model.weights to {run.model} "
            "and choose another --out."
        )
    if resolved.train.steps < reached and not resolved.shared_tokens:
        raise InputError(
            f"{run.path} is at step {reached:,}, past this job's {resolved.train.steps:,}. Choose another --out."
        )


def _changes(run: RunFolder, resolved: ResolvedJob) -> dict[str, str]:
    sections = {"train", "layout", "diloco", "cluster"}
    before, after = (job.model_dump(include=sections) for job in (run.job(), validate_job(resolved.table(), "the job")))
    changed = differences(before, after)
    return {key: f"{key} changed from {old} to {new}." for key, (old, new) in changed.items()}


def _summary_if_finished(run: RunFolder, resolved: ResolvedJob) -> dict[str, Any] | None:
    if not (run.summary_file.exists() and run.model.exists() and run.report_file.exists()):
        return None
    summary = read_json_object(run.summary_file)
    if resolved.shared_tokens:
        if summary["stopped_by"] != "steps" or summary["tokens"] < resolved.shared_tokens:
            return None
    elif (summary["steps"], summary["stopped_by"]) != (resolved.train.steps, "steps"):
        return None
    changes = _changes(run, resolved)
    # The old result must not pass for that of other settings.
    if unapplied := [text for key, text in changes.items() if not key.startswith(_WITHOUT_EFFECT_ON_RESULT)]:
        raise InputError(
            f"{run.path} is finished, but {' '.join(unapplied)} Choose another --out, or raise train.steps."
        )
    return summary | {"run": str(run.path)}


def _record_origin(run: RunFolder, job: ResolvedJob, prepared: Prepared) -> None:
    if job.weights:
        find_weights(job.shape, weights_folder(job.weights))
    with folder_written_whole(run.tokenizer) as folder:
        prepared.tokenizer.save(folder)
    run.update_identity(
        data_fingerprint=prepared.fingerprint,
        tokenizer_fingerprint=prepared.tokenizer.fingerprint,
        weights_fingerprint=fingerprint_weights(job.weights) if job.weights else None,
    )
