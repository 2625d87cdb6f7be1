"""Keep this start's entry in the ledger, and write it every few seconds so that a kill loses no more than those."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from forerun.runs.folder import RunFolder, write_record
from forerun.runs.ledger import Attempt, Event, EventKind, Ledger
from forerun.runs.listener import Listener
from forerun.runs.news import Ending, News
from forerun.runs.rounds import append_round

_WRITE_EVERY_SECONDS = 2.0
_MAX_REPEATING_EVENTS = 200
_REPEATING_KINDS = ("skipped_step", "diloco")


class Accounts:
    def __init__(
        self,
        run: RunFolder,
        attempt: Attempt,
        listener: Listener,
        last_step: int,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """`attempt.seconds` is what was spent before the accounts opened."""
        self.ledger, self.attempt = Ledger.of(run), attempt
        self.index = len(self.ledger.attempts)
        self.ledger.attempts.append(attempt)
        self.ending: Ending | None = None
        self._run, self._listener, self._last_step, self._clock = run, listener, last_step, clock
        self._started = clock() - attempt.seconds
        self._lock = threading.Lock()

    def receive(self, news: News) -> None:
        attempt = self.attempt
        with self._lock:
            for phase, seconds in (news.step or news).phase_seconds.items():
                attempt.phase_seconds[phase] = attempt.phase_seconds.get(phase, 0.0) + seconds
            if news.event and (news.event.kind not in _REPEATING_KINDS or len(attempt.events) < _MAX_REPEATING_EVENTS):
                attempt.events.append(news.event)
            if news.energy:
                attempt.energy_joules, attempt.energy_source = news.energy
            attempt.ranks = news.ranks or attempt.ranks
            attempt.initial_validation = news.initial_validation or attempt.initial_validation
            self.ending = news.ending or self.ending
        self._last_step = news.last_step or self._last_step
        if news.round:
            append_round(self._run.rounds_file, news.round)
        if news.stage:
            self._listener.stage(*news.stage)
        if news.initial_validation and news.initial_validation.loss is not None:
            self._listener.say(f"Before training: validation loss {news.initial_validation.loss:.3f}")
        if news.step:
            peak_flops_per_s = attempt.peak.mixed_flops_per_s or attempt.peak.flops_per_s
            mfu = news.step.flops / news.step.step_seconds / peak_flops_per_s
            self._listener.step(news.step, self._last_step, mfu)
        if news.event and news.event.kind != "failed":  # a failure is shown by whoever catches it
            self._listener.say(news.event.text)

    def note(self, kind: EventKind, text: str) -> None:
        self.receive(News(event=Event(kind=kind, text=text)))

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = self._clock()
        try:
            yield
        finally:
            self.receive(News(phase_seconds={name: self._clock() - start}))

    def write(self) -> None:
        with self._lock:
            self.attempt.seconds = self._clock() - self._started
            write_record(self.ledger, self._run.ledger_file)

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
