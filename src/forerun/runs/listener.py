"""Progress callbacks. The base class shows nothing; the command line and API users subclass it."""

from forerun.runs.ledger import InitialValidation
from forerun.runs.metrics import StepRecord


class Listener:
    def say(self, text: str) -> None:
        """A choice that was made, or something that happened."""

    def stage(self, name: str, done: int = 0, total: int | None = None) -> None:
        """Progress of work other than training steps."""

    def initial_validation(self, scores: InitialValidation) -> None:
        """The model was validated before its first step."""

    def step(self, record: StepRecord, last_step: int, mfu: float) -> None:
        """A training step has finished."""


class ForwardingListener(Listener):
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self.say, self.stage = listener.say, listener.stage  # type: ignore[method-assign]

    def initial_validation(self, scores: InitialValidation) -> None:
        self._listener.initial_validation(scores)

    def step(self, record: StepRecord, last_step: int, mfu: float) -> None:
        self._listener.step(record, last_step, mfu)


class ProgressOnly(Listener):
    """For work that is done ahead, and whose messages come again when its result is used."""

    def __init__(self, listener: Listener) -> None:
        self.stage = listener.stage  # type: ignore[method-assign]


SILENT = Listener()
