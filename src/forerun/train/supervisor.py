"""Decide when a run validates, saves and stops, and log each step."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from forerun.job.errors import RunFailedError
from forerun.job.resolved import ResolvedTrain
from forerun.job.section import parse_seconds
from forerun.model.scoring import Score
from forerun.runs.metrics import StepRecord
from forerun.train.accounts import Accounts

MAX_SKIPPED_IN_A_ROW = 5
SIGNALS = {"SIGINT": signal.SIGINT, "SIGTERM": signal.SIGTERM, "SIGHUP": signal.SIGHUP}


class RunSupervisor:
    def __init__(
        self,
        settings: ResolvedTrain,
        accounts: Accounts,
        observers: Sequence[Callable[[StepRecord], None]],
        validate: Callable[[], Score],
        save: Callable[[int], None],
    ) -> None:
        self._settings, self._accounts, self._observers = settings, accounts, observers
        self._validate, self._save = validate, save
        self._saved_at, self._skipped_in_a_row = time.monotonic(), 0
        self._signal: str | None = None
        self._signalled_at = 0.0
        self.stopped_by: str | None = None
        self.last_score: Score | None = None

    def stop_reason(self, step: int) -> str | None:
        ledger, settings = self._accounts.up_to_now(), self._settings
        if self._signal:
            return self._signal
        if step >= settings.steps:
            return "steps"
        if settings.max_hours and ledger.seconds() >= settings.max_hours * 3600:
            return "max_hours"
        if settings.max_cost and (ledger.cost() or 0) >= settings.max_cost:
            return "max_cost"
        return None

    def _validation_due(self, step: int) -> bool:
        return self._settings.validate_every > 0 and step % self._settings.validate_every == 0

    def _checkpoint_due(self, step: int) -> bool:
        every = self._settings.checkpoint_every
        return (
            step % every == 0 if isinstance(every, int) else time.monotonic() - self._saved_at >= parse_seconds(every)
        )

    def wants_pause(self, step: int) -> bool:
        return bool(self.stop_reason(step)) or self._validation_due(step) or self._checkpoint_due(step)

    def observe(self, record: StepRecord) -> None:
        self._accounts.add_seconds(record.phase_seconds)
        for observer in self._observers:
            observer(record)
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if record.skipped else 0
        if record.skipped:
            self._accounts.note("skipped_step", f"Step {record.step} was skipped: its loss or gradient was not finite.")
        if self._skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW:
            raise diverged(f"{MAX_SKIPPED_IN_A_ROW} steps in a row were not finite, up to step {record.step}")

    def pause(self, record: StepRecord) -> bool:
        self.stopped_by, self.last_score = self.stop_reason(record.step), None
        # After a signal the checkpoint comes first: a scheduler's kill follows within seconds.
        if self.stopped_by not in SIGNALS and (self.stopped_by or self._validation_due(record.step)):
            try:
                self.last_score = self._validate()
            except _InterruptedError:
                self.stopped_by = self._signal
            else:
                record.val_loss, record.val_bits_per_byte = self.last_score.loss, self.last_score.bits_per_byte
        self.observe(record)
        if self.stopped_by and self.last_score and not math.isfinite(self.last_score.loss):
            raise diverged(f"The validation loss after step {record.step} is not finite")
        # Weights that just gave a non-finite step must not push good checkpoints out.
        if self.stopped_by or (self._checkpoint_due(record.step) and not record.skipped):
            self._save(record.step)
            self._saved_at = time.monotonic()
        return self.stopped_by is not None

    def yield_to_signal(self) -> None:
        """For long work inside a pause to call now and then."""
        if self._signal:
            raise _InterruptedError

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Turn a signal into a save at the end of the step. A second Ctrl-C leaves at once."""

        def note_signal(number: int, _frame: object) -> None:
            if number == signal.SIGINT and self._signal and time.monotonic() - self._signalled_at > 1:
                raise KeyboardInterrupt
            self._signal, self._signalled_at = signal.Signals(number).name, time.monotonic()

        main_thread = threading.current_thread() is threading.main_thread()
        # Under nohup the hang-up is ignored, and stays so.
        caught = [
            n for n in SIGNALS.values() if main_thread and (n, signal.getsignal(n)) != (signal.SIGHUP, signal.SIG_IGN)
        ]
        previous = {number: signal.signal(number, note_signal) for number in caught}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)


class _InterruptedError(Exception):
    pass


def diverged(what: str) -> RunFailedError:
    return RunFailedError(f"{what}. Lower train.lr and run the command again: it goes on from the last checkpoint.")
