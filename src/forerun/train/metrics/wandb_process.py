"""The process that calls the wandb library. It reads lines of JSON, and each line that it prints is shown to the user.

The first line has the project and the job, the last has the status and the summary, and each other line is a step.
"""

import json
import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import wandb
from pydantic import BaseModel, Field

from forerun.core.errors import InputError
from forerun.core.urls import redact_message
from forerun.runs.folder import RunFolder, read_record, write_record

_DEFAULT_PROJECT = "forerun"
_TIMEOUT_SECONDS = {"WANDB_INIT_TIMEOUT": "30", "WANDB_FINISH_TIMEOUT": "30"}
_SAMPLE_COLUMNS: list[Any] = ["source", "prompt", "before", "after", "reference", "rejected"]
# Nothing is collected but what is logged: no console, code, git state, packages or details of the machine.
_PRIVATE: dict[str, Any] = {
    "console": "off",
    "host": "",
    "save_code": False,
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "sagemaker_disable": True,
    "x_disable_meta": True,
    "x_disable_viewer": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}


class _WandbRunRecord(BaseModel):
    """RUN/wandb.json, which lets a resumed run log to the same W&B run."""

    format_version: Literal[1] = 1
    run_id: str = Field(default_factory=lambda: uuid.uuid4().hex[:16])
    last_step: int = -1  # offline, no server can say what has been logged


def _say(text: str) -> None:
    with suppress(OSError):  # training may have been killed
        print(text, flush=True)


def _describe(error: Exception) -> str:
    message = redact_message(str(error), os.environ.get("WANDB_BASE_URL", ""))
    if key := os.environ.get("WANDB_API_KEY"):
        message = message.replace(key, "***")
    return f"{' '.join(message.split()):.300}".rstrip(".") or type(error).__name__


def _login_problem(run: RunFolder) -> str | None:
    """Look for credentials without prompting, and without contacting the server."""
    try:
        if wandb.setup(wandb.Settings(**_PRIVATE)).settings.mode in ("offline", "dryrun", "disabled"):
            return None
        problem = None if wandb.login(prompt=False, verify=False) else "W&B has no credentials"
    except Exception as error:  # a malformed key or setting
        problem = f"W&B cannot log in: {_describe(error)}"
    return problem and (
        f"{problem}. The run is logged offline, in {run.path / 'wandb'}. To log online, run `wandb login` or set "
        "WANDB_API_KEY."
    )


def _open(run: RunFolder, run_id: str, first: dict[str, Any]) -> Any:
    entity, _, project = first["project"].rpartition("/")

    def init(**options: Any) -> Any:
        return wandb.init(
            entity=entity or None,
            project=project or os.environ.get("WANDB_PROJECT") or _DEFAULT_PROJECT,
            id=run_id,
            name=os.environ.get("WANDB_NAME") or run.path.resolve().name,
            dir=run.path,
            config=first["config"],
            allow_val_change=True,
            settings=wandb.Settings(finish_timeout_raises=True, **_PRIVATE),
            **options,
        )

    if not _login_problem(run):
        try:
            return init(resume="allow")
        except Exception as error:  # the library has no common base class for these
            _say(f"W&B failed: {_describe(error)}. Training continues.")
            wandb.teardown()  # frees the run's id
    return init(mode="offline")


def _upload(run: RunFolder, messages: Iterator[dict[str, Any]]) -> None:
    link, record = run.path / "wandb.json", _WandbRunRecord()
    with suppress(InputError, OSError):
        record = read_record(_WandbRunRecord, link)
    write_record(record, link)
    remote = _open(run, record.run_id, next(messages))
    if remote.disabled:
        return
    if remote.offline:
        _say(f"Logging to W&B offline. To upload the run later: wandb sync {Path(remote.dir).parent}")
    else:
        record.last_step = remote.step - 1
        _say(f"Logging to W&B at {remote.url}")
    status = None
    for message in messages:
        if status := message.get("status"):
            remote.summary.update(message["summary"])
            if samples := message["samples"]:
                table = wandb.Table(_SAMPLE_COLUMNS, [[row[key] or "" for key in _SAMPLE_COLUMNS] for row in samples])
                remote.log({"samples": table}, step=record.last_step)
        elif message["step"] > record.last_step:
            remote.log(message["values"], step=message["step"])
            record.last_step = message["step"]
    write_record(record, link)
    remote.finish(exit_code=int(status != "FINISHED"))


def main(folder: str, action: str) -> None:
    for name, seconds in _TIMEOUT_SECONDS.items():
        os.environ.setdefault(name, seconds)
    run = RunFolder(Path(folder))
    if action == "check":
        if problem := _login_problem(run):
            _say(problem)
        return
    try:
        _upload(run, (json.loads(line) for line in sys.stdin if line.endswith("\n")))
    except Exception as error:  # the library has no common base class for these
        _say(f"W&B failed: {_describe(error)}. The run folder has all the metrics.")


if __name__ == "__main__":
    main(*sys.argv[1:])
