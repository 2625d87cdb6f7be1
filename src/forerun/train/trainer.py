"""One rank's part of a run: build its share of the model, restore or initialise it, and train until stopped."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import torch

from forerun.data import Prepared, RowOrder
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
from forerun.train.learner import Learner, build_learner
from forerun.train.loop import run_steps
from forerun.train.orders import Orders
from forerun.train.readings import Readings
from forerun.train.signals import catching_stop_signals
from forerun.train.supervisor import RunSupervisor
from forerun.train.tensorboard import tensorboard_observer
from forerun.train.validation import Validation


def train_rank(orders: Orders, device: torch.device, rank: int, tell: Tell) -> None:
    """With several ranks, the default process group exists already. Only rank 0's `tell` need go anywhere."""
    job, run = orders.job, RunFolder(orders.run)
    tell(News(stage=("Building the model", 0, None)))
    mesh, prepared = Mesh(job.layout, device, rank), Prepared.open(orders.prepared)
    learner = build_learner(job, mesh)
    _fill(learner, orders)
    order = RowOrder(prepared, job.train.seq_len, job.train.seed)
    validation = Validation(learner, run.validation_texts(), prepared.tokenizer, job.train)
    steps = range(orders.resume_step + 1, job.train.steps + 1)
    with (
        _step_log(orders, writes=rank == 0) as log,
        closing(RunSupervisor(orders, learner, validation, tell, log)) as supervisor,
        catching_stop_signals(supervisor.note_signal),
    ):
        stage = "Compiling and taking the first step" if learner.model.compiled else "Taking the first step"
        tell(News(stage=(stage, 0, None), phase_seconds={"start_up": time.time() - orders.given_at}))
        # A new run takes a step even if its limit has passed, so that there is a model and a rate to report.
        if not (orders.resume_step and supervisor.ends_at_once(orders.resume_step)):
            batch_of_step = partial(read_batch, job, order.rows, prepared.tokenizer.end_id, mesh.place.dp)
            readings = Readings(job, device, orders.attempt)
            mesh.traffic.within = readings.within
            batches, steps_ahead = batches_on(device, batch_of_step, steps), int(device.type == "cuda")
            run_steps(steps, batches, learner.stepper, learner.updater, readings, supervisor, steps_ahead)
    tell(News(ending=supervisor.ending))


def _fill(learner: Learner, orders: Orders) -> None:
    job = orders.job
    if orders.resume_step:
        StoredParts(checkpoint_folder(RunFolder(orders.run), orders.resume_step)).load(learner.parts())
    elif job.weights:
        import_weights(job.shape, learner.model.parts(), weights_folder(job.weights))
    else:
        initialise(job.shape, learner.model.parts(), job.train.seed)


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
