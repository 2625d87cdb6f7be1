"""One rank's part of a run: build its model shard, restore or initialize it, and train until stopped."""

import signal
import time
from contextlib import closing, nullcontext
from functools import partial

import torch

from forerun.data import PreparedDataset, SequenceSampler
from forerun.data.scored_tokens import scored_by_source
from forerun.job.resolved import ResolvedJob
from forerun.parallel.mesh import Mesh
from forerun.runs.events import Emit, TrainEvent
from forerun.runs.folder import RunFolder
from forerun.runs.metrics import append_step
from forerun.train.batches import batches_on, read_batch
from forerun.train.copying import copying_score
from forerun.train.cuda_graphs import stepper_and_updater
from forerun.train.diloco_sync import DilocoSchedule
from forerun.train.launch.signals import catching_stop_signals
from forerun.train.loop import run_steps
from forerun.train.metrics.step_metrics import StepMetrics
from forerun.train.metrics.tensorboard import logged_to_tensorboard
from forerun.train.samples import record_samples
from forerun.train.step_schedule import SingleWorkerSchedule, StepSchedule
from forerun.train.supervisor import RunSupervisor
from forerun.train.task_validation import TaskValidation
from forerun.train.train_state import TrainState, build_train_state
from forerun.train.validation import Validation
from forerun.train.weight_loading import load_weights
from forerun.train.worker_config import WorkerConfig


def train_rank(worker_config: WorkerConfig, device: torch.device, rank: int, emit: Emit) -> None:
    """With several ranks, the default process group must already exist. Only rank 0's events need to be delivered."""
    folder, logs = RunFolder(worker_config.run).tensorboard, rank == 0 and worker_config.job.train.tensorboard
    with logged_to_tensorboard(emit, folder, worker_config.resume_step + 1) if logs else nullcontext(emit) as logged:
        _train(worker_config, device, rank, logged)


def _train(worker_config: WorkerConfig, device: torch.device, rank: int, emit: Emit) -> None:
    job, run = worker_config.job, RunFolder(worker_config.run)
    emit(TrainEvent(stage=("Building the model", 0, None)))
    mesh, prepared = Mesh(job.layout, device, rank), PreparedDataset.open(worker_config.prepared)
    train_state = build_train_state(job, mesh)
    sampler = sampler_of(job, prepared)
    held_out = scored_by_source(run.validation_records(), prepared)
    validation = Validation(train_state, held_out, run.validation_weights(), job.train)
    last_step = load_weights(train_state, worker_config, sampler, validation, emit)
    if worker_config.limit:
        limit = worker_config.limit.model_copy(update={"last_step": last_step})
        worker_config = worker_config.model_copy(update={"limit": limit})
    log = partial(append_step, run.metrics_file) if rank == 0 else lambda _: None
    task = TaskValidation(worker_config, train_state.model, prepared.tokenizer, emit) if job.eval else None
    signals: list[int] = []

    def note_signal(number: int) -> None:
        signals.append(number)
        supervisor.note_signal(number)

    def sample(step: int) -> None:
        record_samples(run, train_state.model, prepared.tokenizer, step, lambda: bool(signals), emit)

    with (
        closing(_schedule(worker_config, train_state, emit)) as schedule,
        closing(task) if task else nullcontext(),
        closing(RunSupervisor(worker_config, train_state, schedule, validation, task, emit, log)) as supervisor,
        catching_stop_signals(note_signal),
    ):
        emit(TrainEvent(phase_seconds={"start_up": time.time() - worker_config.given_at}))
        # A new single-worker run takes one step even past its limit, so that it has a model and a speed to report.
        if not ((worker_config.resume_step or job.diloco) and supervisor.ends_at_once()):
            if worker_config.outputs.report and not schedule.step:
                supervisor.validate_initial_weights()
                if job.weights:
                    sample(0)
            stage = "Compiling and taking the first step" if train_state.model.compiled else "Taking the first step"
            emit(TrainEvent(stage=(stage, 0, None)))
            read = partial(read_batch, job, sampler.rows, prepared.separator_id, mesh.place.dp)
            step_metrics = StepMetrics(job, device, worker_config.attempt)
            mesh.traffic.within = step_metrics.within
            objective = train_state.forward_pass.objective
            on_device = batches_on(device, lambda first_row: objective.on_host(read(first_row)), job.train.global_batch)
            steps_ahead = int(device.type == "cuda")
            run_steps(
                schedule.next_step,
                objective.batches(on_device),
                *stepper_and_updater(job, train_state),
                step_metrics,
                supervisor,
                steps_ahead,
            )
    if failure := schedule.failure or supervisor.failure:
        raise failure
    result = supervisor.result
    # The last checkpoint is complete by now, so a stop during the samples loses nothing.
    if result and result.step and result.stopped_by not in signal.Signals.__members__:
        with catching_stop_signals(signals.append):
            sample(result.step)
        if signals:
            result.stopped_by = signal.Signals(signals[0]).name
    if result and result.stopped_by == "steps" and worker_config.outputs.copying_score and not job.weights:
        result.copying_score = copying_score(validation.scorer, validation.sequences, job.train.seq_len)
    emit(TrainEvent(result=result))


def sampler_of(job: ResolvedJob, prepared: PreparedDataset) -> SequenceSampler:
    train = job.train
    return SequenceSampler(prepared, train.seq_len, train.seed, train.dataset_fraction or 1.0, job.shape.context)


def _schedule(worker_config: WorkerConfig, train_state: TrainState, emit: Emit) -> StepSchedule:
    if worker_config.diloco:
        return DilocoSchedule(worker_config, train_state.model, emit)
    return SingleWorkerSchedule(worker_config.job, worker_config.resume_step, worker_config.progress)
