"""A process that trains the jobs that it is sent, one after another. Requests and outcomes are lines of JSON."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from forerun.core.errors import InputError, RunFailedError, StoppedBySignalError
from forerun.core.os_errors import explained_failures
from forerun.data.workers import start_worker
from forerun.experiments.early_stopping import EarlyStopping
from forerun.experiments.experiment import Outcome
from forerun.job.load import Table, validate_job
from forerun.plan.calibration.record import Calibration
from forerun.runs.folder import RunFolder
from forerun.train.launch.driver import train_in


class Request(BaseModel):
    job: Table
    out: Path
    calibration: Calibration
    is_trial: bool
    rivals: list[Path]


class WorkerProcess:
    """The process starts with the first request, and again after it has been closed."""

    def __init__(self, environment: dict[str, str]) -> None:
        self._environment = os.environ | environment
        self._process: subprocess.Popen[bytes] | None = None

    def send(self, request: Request) -> None:
        # -P keeps the working directory off the import path. Only the parent gets the terminal's Ctrl-C.
        self._process = self._process or subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            env=self._environment,
            start_new_session=True,
        )
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):
            self._process.stdin.write(request.model_dump_json().encode() + b"\n")

    def outcome(self) -> Outcome:
        """Wait for the run that was sent."""
        process = self._process
        assert process is not None
        assert process.stdout is not None
        if line := process.stdout.readline():
            return Outcome.model_validate_json(line)
        if (status := process.wait()) == -signal.SIGTERM:
            return Outcome(status="interrupted")
        hint = " The system does that when memory runs out." * (status == -signal.SIGKILL)
        return Outcome(status="failed", error=f"Its process ended with status {status}.{hint}")

    def interrupt(self) -> None:
        """The run saves a checkpoint and stops."""
        if self._process:
            self._process.terminate()

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with process:
                process.kill()


def _train(request: Request) -> Outcome:
    started, stopping = time.perf_counter(), EarlyStopping(request.rivals)
    try:
        with explained_failures():
            job, run = validate_job(request.job, "the job"), RunFolder(request.out)
            summary = train_in(run, job, request.calibration, stopping, started, is_trial=request.is_trial)
    except StoppedBySignalError:
        return Outcome(status="stopped early" if stopping.has_stopped else "interrupted")
    except (InputError, RunFailedError) as error:
        return Outcome(status="failed", error=str(error))
    return Outcome(status="finished", val_loss=summary["val_loss"], copying_score=summary.get("copying_score"))


if __name__ == "__main__":
    start_worker(int(sys.argv[1]))
    with os.fdopen(os.dup(1), "w", buffering=1, encoding="utf-8") as outcomes:
        os.dup2(2, 1)  # whatever a library prints is no outcome
        for request_line in sys.stdin.buffer:
            outcomes.write(_train(Request.model_validate_json(request_line)).model_dump_json() + "\n")
