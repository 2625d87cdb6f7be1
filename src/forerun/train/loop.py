"""The training loop. It is handed everything that differs between runs."""

from collections import deque
from collections.abc import Callable
from typing import Protocol

from forerun.runs.metrics import StepRecord
from forerun.train.batches import Batch
from forerun.train.readings import Readings, StepInFlight
from forerun.train.stepper import Stepper
from forerun.train.sync import Step
from forerun.train.updater import Updater


class Supervisor(Protocol):
    def wants_pause(self, step: int) -> bool:
        """Whether something is due after this step: synchronizing, validation, a checkpoint, the end."""

    def observe(self, record: StepRecord) -> None:
        """Take a step's record, while the next step may already be running."""

    def pause(self, record: StepRecord) -> bool:
        """Take a step's record with the device idle, and do what is due. True stops the run."""


def run_steps(
    next_step: Callable[[], Step],
    batch_from: Callable[[int], Batch],
    stepper: Stepper,
    updater: Updater,
    readings: Readings,
    supervisor: Supervisor,
    steps_ahead: int,
) -> None:
    """The host queues `steps_ahead` steps beyond the one whose figures it reads, so that a GPU never runs dry."""
    in_flight: deque[StepInFlight] = deque()
    readings.restart()
    while True:
        step = next_step()
        batch = batch_from(step.first_row)
        readings.enter("forward_backward")
        outcome = stepper.forward_backward(batch)
        readings.enter("optimizer")
        in_flight.append(readings.send(step, updater.update(step.lr, batch, outcome)))

        pausing = supervisor.wants_pause(step.number)
        while len(in_flight) > (1 if pausing else steps_ahead):
            supervisor.observe(readings.receive(in_flight.popleft()))
        readings.enter("data")
        if pausing:
            if supervisor.pause(readings.receive(in_flight.popleft())):
                return
            readings.restart()
