"""Keep this start's entry in the ledger, and write it every few seconds so that a kill loses no more than those."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from forerun.runs.folder import RunFolder, write_record
from forerun.runs.ledger import Attempt, Event, EventKind, Ledger
from forerun.runs.listener import Listener
from forerun.train.energy import EnergyMeter

_WRITE_EVERY_SECONDS = 2.0
_MAX_EVENTS = 200


class Accounts:
    def __init__(
        self,
        run: RunFolder,
        attempt: Attempt,
        listener: Listener,
        meter: EnergyMeter | None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """`attempt.seconds` is what was spent before the accounts opened."""
        self.ledger, self.attempt, self.listener = Ledger.of(run), attempt, listener
        self.index = len(self.ledger.attempts)
        self.ledger.attempts.append(attempt)
        self._run, self._meter, self._clock = run, meter, clock
        self._started = clock() - attempt.seconds
        self._lock = threading.Lock()

    def add_seconds(self, phase_seconds: dict[str, float]) -> None:
        with self._lock:
            for phase, seconds in phase_seconds.items():
                self.attempt.phase_seconds[phase] = self.attempt.phase_seconds.get(phase, 0.0) + seconds

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = self._clock()
        try:
            yield
        finally:
            self.add_seconds({name: self._clock() - start})

    def note(self, kind: EventKind, text: str) -> None:
        with self._lock:
            if kind != "skipped_step" or len(self.attempt.events) < _MAX_EVENTS:
                self.attempt.events.append(Event(kind=kind, text=text))
        if kind != "failed":  # a failure is shown by whoever catches it
            self.listener.say(text)

    def up_to_now(self) -> Ledger:
        self.attempt.seconds = self._clock() - self._started
        return self.ledger

    def write(self) -> None:
        with self._lock:
            # A counter that stands still, as in many virtual machines, is no meter.
            if self._meter and (joules := self._meter.joules()):
                self.attempt.energy_joules, self.attempt.energy_source = joules, self._meter.source
            write_record(self.up_to_now(), self._run.ledger_file)

    @contextmanager
    def kept(self) -> Iterator[None]:
        closed = threading.Event()

        def write_until_closed() -> None:
            while not closed.wait(_WRITE_EVERY_SECONDS):
                with suppress(OSError):  # a full disk is reported by the loop's own next write
                    self.write()

        self.write()
        writer = threading.Thread(target=write_until_closed, daemon=True)
        writer.start()
        try:
            yield
        finally:
            closed.set()
            writer.join()
            self.write()
