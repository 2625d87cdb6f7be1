"""One rank's part of a run: build its share of the model, restore or initialise it, and train until stopped."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import torch

from forerun.data import Prepared, RowOrder
from forerun.data.scored import scored_by_source
from forerun.job.hub import weights_folder
from forerun.model.hf import import_weights
from forerun.model.initial import initialise
from forerun.model.stored import StoredParts
from forerun.parallel.mesh import Mesh
from forerun.runs.checkpoints import checkpoint_folder
from forerun.runs.folder import RunFolder
from forerun.runs.metrics import StepRecord, append_step
from forerun.runs.news import News, Tell
from forerun.train.batches import batches_on, read_batch
from forerun.train.diloco_sync import DilocoSync
from forerun.train.learner import Learner, build_learner
from forerun.train.loop import run_steps
from forerun.train.orders import Orders
from forerun.train.readings import Readings
from forerun.train.signals import catching_stop_signals
from forerun.train.supervisor import RunSupervisor
from forerun.train.sync import Alone, Sync
from forerun.train.tensorboard import tensorboard_observer
from forerun.train.updater import LOSS_SCALE_PART
from forerun.train.validation import Validation


def train_rank(orders: Orders, device: torch.device, rank: int, tell: Tell) -> None:
    """With several ranks, the default process group exists already. Only rank 0's `tell` need go anywhere."""
    job, run = orders.job, RunFolder(orders.run)
    tell(News(stage=("Building the model", 0, None)))
    mesh, prepared = Mesh(job.layout, device, rank), Prepared.open(orders.prepared)
    learner = build_learner(job, mesh)
    _fill(learner, orders)
    order = RowOrder(prepared, job.train.seq_len, job.train.seed)
    held_out = scored_by_source(run.validation_records(), prepared)
    validation = Validation(learner, held_out, run.validation_weights(), job.train)
    with (
        _step_log(orders, writes=rank == 0) as log,
        closing(_sync(orders, learner, tell)) as sync,
        closing(RunSupervisor(orders, learner, sync, validation, tell, log)) as supervisor,
        catching_stop_signals(supervisor.note_signal),
    ):
        tell(News(phase_seconds={"start_up": time.time() - orders.given_at}))
        # A new run on its own takes a step even if its limit has passed, so that there is a model and a rate to report.
        if not ((orders.resume_step or job.diloco) and supervisor.ends_at_once()):
            if not sync.step:
                supervisor.validate_initial_weights()
            stage = "Compiling and taking the first step" if learner.model.compiled else "Taking the first step"
            tell(News(stage=(stage, 0, None)))
            read = partial(read_batch, job, order.rows, prepared.separator_id, mesh.place.dp)
            readings = Readings(job, device, orders.attempt)
            mesh.traffic.within = readings.within
            batch_from, steps_ahead = batches_on(device, read, job.train.global_batch), int(device.type == "cuda")
            run_steps(sync.next_step, batch_from, learner.stepper, learner.updater, readings, supervisor, steps_ahead)
    if sync.failure:
        raise sync.failure
    tell(News(ending=supervisor.ending))


def _fill(learner: Learner, orders: Orders) -> None:
    job = orders.job
    if orders.resume_step:
        stored = StoredParts(checkpoint_folder(RunFolder(orders.run), orders.resume_step))
        # A run may turn to FP16 when it resumes, and its loss scale then starts afresh.
        stored.load(
            {name: part for name, part in learner.parts().items() if name != LOSS_SCALE_PART or stored.holds(name)}
        )
    elif orders.diloco and not orders.diloco.has_first_weights:
        return  # they come from the store
    elif job.weights:
        import_weights(job.shape, learner.model.parts(), weights_folder(job.weights))
    else:
        initialise(job.shape, learner.model.parts(), job.train.seed)
    learner.model.weights_changed()


def _sync(orders: Orders, learner: Learner, tell: Tell) -> Sync:
    if orders.diloco:
        return DilocoSync(orders, learner.model, tell)
    return Alone(orders.job, orders.resume_step, orders.course)


@contextmanager
def _step_log(orders: Orders, writes: bool) -> Iterator[Callable[[StepRecord], None]]:
    run = RunFolder(orders.run)
    observers: list[Callable[[StepRecord], None]] = [partial(append_step, run.metrics_file)] if writes else []

    def log(record: StepRecord) -> None:
        for observe in observers:
            observe(record)

    with ExitStack() as stack:
        if writes and orders.job.train.tensorboard:
            observers.append(stack.enter_context(tensorboard_observer(run.tensorboard, orders.resume_step + 1)))
        yield log
