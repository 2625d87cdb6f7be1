"""One start of a run: restore or initialise the model, train until something stops it, and export."""

import signal
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch

from forerun.data import Prepared, RowOrder
from forerun.job.errors import StoppedBySignalError
from forerun.job.files import folder_written_whole
from forerun.job.hub import weights_folder
from forerun.job.resolved import ResolvedJob
from forerun.model.hf import export_weights, import_weights
from forerun.model.initial import initialise
from forerun.model.scoring import Score
from forerun.model.stored import load_tensors, save_tensors
from forerun.runs.checkpoints import checkpoint_folder, last_whole_checkpoint, new_checkpoint, set_aside_after
from forerun.runs.folder import RunFolder
from forerun.runs.metrics import StepRecord, append_step, drop_steps_after
from forerun.train.accounts import Accounts
from forerun.train.batches import Batch, batches_on, make_batch
from forerun.train.device import peak_memory_bytes
from forerun.train.learner import build_learner
from forerun.train.loop import run_steps
from forerun.train.readings import Readings
from forerun.train.supervisor import SIGNALS, RunSupervisor
from forerun.train.tensorboard import tensorboard_observer
from forerun.train.validation import Validation


@dataclass(frozen=True)
class Ending:
    stopped_by: str
    score: Score


class Trainer:
    def __init__(
        self, job: ResolvedJob, prepared: Prepared, run: RunFolder, device: torch.device, accounts: Accounts
    ) -> None:
        self._job, self._prepared, self._run, self._device, self._accounts = job, prepared, run, device, accounts
        self._learner = build_learner(job, device)
        self._order = RowOrder(prepared, job.train.seq_len, job.train.seed)
        self._validation = Validation(prepared, job.train)
        self._observers: list[Callable[[StepRecord], None]] = [partial(append_step, run.metrics_file), self._show]
        self._supervisor = RunSupervisor(job.train, accounts, self._observers, self._validate, self._save)
        self._step = 0

    def train(self) -> Ending:
        job, supervisor = self._job, self._supervisor
        with ExitStack() as stack:
            with self._accounts.phase("start_up"):
                self._restore_or_initialise()
                self._validation.write(self._run)
                if job.train.tensorboard:
                    self._observers.append(
                        stack.enter_context(tensorboard_observer(self._run.tensorboard, self._step + 1))
                    )
            # A new run takes one step even if its limit has passed, so that there is a model and a rate to report.
            reason, score = supervisor.stop_reason(self._step) if self._step else None, None
            if reason is None:
                with supervisor.catching_signals():
                    self._run_steps(range(self._step + 1, job.train.steps + 1))
                reason, score = str(supervisor.stopped_by), supervisor.last_score
        if reason in SIGNALS:
            message = f"Saved step {self._step:,} after {reason}. The same command goes on from there."
            raise StoppedBySignalError(message, signal.Signals[reason])
        if reason != "steps":
            self._accounts.note("stopped", f"train.{reason} was reached at step {self._step:,}. Raise it to go on.")
        ending = Ending(reason, score or self._validate())
        self._export()
        return ending

    def _restore_or_initialise(self) -> None:
        job, run, model = self._job, self._run, self._learner.model
        step = last_whole_checkpoint(run, partial(self._accounts.note, "damaged_checkpoint"))
        if step is not None:
            load_tensors(model.state_dict(), checkpoint_folder(run, step), "model")
            load_tensors(self._learner.updater.state, checkpoint_folder(run, step), "optimizer")
            set_aside_after(run, step)
            self._step = self._accounts.attempt.resumed_from_step = step
            self._accounts.note("resumed", f"Resumed from the checkpoint of step {step:,}.")
        elif job.weights:
            import_weights(model, weights_folder(job.weights))
        else:
            initialise(model, job.train.seed)
        drop_steps_after(run.metrics_file, self._step)

    def _run_steps(self, steps: range) -> None:
        learner, device = self._learner, self._device
        self._accounts.listener.stage("Compiling and taking the first step" if learner.compiled else "First step")
        run_steps(
            steps,
            batches_on(device, self._batch_of_step, steps),
            learner.stepper,
            learner.updater,
            Readings(self._job, device, self._accounts.index),
            self._supervisor,
            steps_ahead=int(device.type == "cuda"),
        )

    def _batch_of_step(self, step: int) -> Batch:
        rows = self._job.train.global_batch
        return make_batch(self._job, self._order.rows((step - 1) * rows, rows), self._prepared.tokenizer.end_id)

    def _show(self, record: StepRecord) -> None:
        attempt = self._accounts.attempt
        attempt.peak_memory_bytes = peak_memory_bytes(self._device)
        mfu = record.flops / record.step_seconds / attempt.peak.flops_per_s
        self._accounts.listener.step(record, self._job.train.steps, mfu)

    def _validate(self) -> Score:
        def on_tokens(done: int, total: int) -> None:
            self._accounts.listener.stage("Validating", done, total)
            self._supervisor.yield_to_signal()

        with self._accounts.phase("validation"):
            return self._validation.score(self._learner.model, self._learner.compiled, on_tokens)

    def _save(self, step: int) -> None:
        with (
            self._accounts.phase("checkpoint"),
            new_checkpoint(self._run, step, self._job.train.keep_checkpoints) as folder,
        ):
            save_tensors(self._learner.model.state_dict(), folder, "model")
            save_tensors(self._learner.updater.state, folder, "optimizer")
        self._step = step

    def _export(self) -> None:
        tokenizer = self._prepared.tokenizer
        self._accounts.listener.stage("Exporting")
        with self._accounts.phase("export"), folder_written_whole(self._run.model) as folder:
            tensors = self._learner.model.state_dict().items()
            export_weights(self._job.shape, tensors, folder, tokenizer.start_id, tokenizer.end_id)
            tokenizer.save(folder)
        self._run.update_identity(exported_step=self._step)
