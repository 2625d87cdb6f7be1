"""Log a run to Weights & Biases, through a child process that is sent lines of JSON.

The library can prompt, retry for ever and wait at exit. In a process of its own, none of that can reach training.
"""

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from forerun.runs.checkpoints import newest_checkpoint_step
from forerun.runs.folder import RunFolder
from forerun.runs.listener import Listener
from forerun.train.metrics.tracking import Status, earlier_metrics, summary_scalars

_LOGIN_CHECK_SECONDS = 30
# After a signal, a scheduler's kill follows within seconds.
_CLOSE_SECONDS: dict[Status, float] = {"FINISHED": 75, "FAILED": 75, "KILLED": 5}


def _start(run: RunFolder, *arguments: str) -> subprocess.Popen[str]:
    folder = run.path.absolute() / "wandb"
    own = {"WANDB_DATA_DIR": folder / "data", "WANDB_CACHE_DIR": folder / "cache", "WANDB_ERROR_REPORTING": "false"}
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "forerun.train.metrics.wandb_process", str(folder.parent), *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {name: str(value) for name, value in own.items()},
        errors="replace",
        start_new_session=True,  # Ctrl-C must leave it time to end the W&B run
    )


def report_missing_login(run: RunFolder, listener: Listener) -> None:
    with suppress(OSError, subprocess.TimeoutExpired), _start(run, "check") as process:
        try:
            for line in process.communicate(timeout=_LOGIN_CHECK_SECONDS)[0].splitlines():
                listener.say(line)
        finally:
            process.kill()


class WandbUploader:
    def __init__(self, run: RunFolder, setting: bool | str, listener: Listener) -> None:
        """The run's job must already be recorded, which removes its secrets."""
        self._run, self._listener, self._unsent = run, listener, SimpleQueue[dict[str, Any] | None]()
        self._unsent.put({"project": setting if isinstance(setting, str) else "", "config": run.identity().job})
        # W&B keeps the first values that it gets for a step, so leave out the steps that are about to be repeated.
        saved_step = newest_checkpoint_step(run)
        for step, values in earlier_metrics(run) if saved_step else ():
            if step <= saved_step:
                self.log(step, values)
        self._process: subprocess.Popen[str] | None = None
        try:
            self._process = _start(run, "upload")
        except OSError as error:
            listener.say(f"Logging to W&B could not start: {error}. The run folder has all the metrics.")
            return
        self._threads = [
            threading.Thread(target=work, args=[self._process], daemon=True) for work in (self._send, self._relay)
        ]
        for thread in self._threads:
            thread.start()

    def log(self, step: int, values: dict[str, float]) -> None:
        self._unsent.put({"step": step, "values": values})

    def _send(self, process: subprocess.Popen[str]) -> None:
        assert process.stdin is not None
        with suppress(OSError), process.stdin:  # the process has ended
            for message in iter(self._unsent.get, None):
                print(json.dumps(message, default=str), file=process.stdin, flush=True)

    def _relay(self, process: subprocess.Popen[str]) -> None:
        assert process.stdout is not None
        with process.stdout:
            for line in process.stdout:
                self._listener.say(line.rstrip())

    def close(self, status: Status, summary: dict[str, Any]) -> None:
        if self._process is None:
            return
        self._unsent.put({"status": status, "summary": summary_scalars(summary), "samples": summary.get("samples")})
        self._unsent.put(None)
        self._listener.stage("Finishing the W&B run")
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_CLOSE_SECONDS[status])
        finally:
            self._process.kill()
        exit_status = self._process.wait()
        for thread in self._threads:
            thread.join(1)
        if exit_status:
            self._listener.say("Logging to W&B did not finish. The run folder has all the metrics.")
