"""Log a run to MLflow. If the store fails, training continues and the run folder still has every metric."""

import threading
import time
from collections import deque
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from pydantic import BaseModel

from forerun.core.errors import RunFailedError
from forerun.report.run_page import write_run_page
from forerun.runs.folder import RunFolder, read_record, write_record
from forerun.runs.listener import Listener
from forerun.runs.mlflow_store import MlflowStore, get_or_none
from forerun.train.metrics.tracking import Status, earlier_metrics, summary_scalars

_QueuedStep = tuple[int, int, dict[str, float]]  # step, time in ms, metrics
_SEND_EVERY_SECONDS = 5
_MAX_VALUES_PER_REQUEST = 1000  # MLflow's limit, which counts tags too


class _MlflowRunRecord(BaseModel):
    """RUN/mlflow.json, which lets a resumed run log to the same MLflow run."""

    format_version: Literal[1] = 1
    run_id: str


def tracking_store(setting: bool | str) -> MlflowStore | None:
    """Open the store that `train.mlflow` names. Raises InputError if it is unreachable."""
    return MlflowStore(setting if isinstance(setting, str) else None, create=True) if setting else None


class MlflowUploader:
    def __init__(self, run: RunFolder, store: MlflowStore, listener: Listener) -> None:
        """The run's job must already be recorded."""
        self._run, self._store, self._listener, self._unsent = run, store, listener, deque[_QueuedStep]()
        with store.translate_errors():
            self._id, logged_step = self._open()
        for step, values in earlier_metrics(run):
            if step > logged_step:
                self.log(step, values)
        listener.say(f"Logging to MLflow at {store.safe_uri}.")
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._send_periodically, daemon=True)
        self._thread.start()

    def log(self, step: int, values: dict[str, float]) -> None:
        self._unsent.append((step, int(1000 * time.time()), values))

    def _open(self) -> tuple[str, int]:
        """Return the MLflow run's id and its last logged step."""
        client, link, identity = self._store.client, self._run.path / "mlflow.json", self._run.identity()
        found = get_or_none(client.get_run, read_record(_MlflowRunRecord, link).run_id) if link.exists() else None
        if found and found.info.lifecycle_stage == "active":
            run_id, logged_step = found.info.run_id, int(found.data.tags.get("forerun.last_step", -1))
            client.update_run(run_id, status="RUNNING")
        else:
            fingerprints = identity.model_dump(include={"data_fingerprint", "tokenizer_fingerprint"}, exclude_none=True)
            tags = {f"forerun.{key}": value for key, value in fingerprints.items()}
            run_id, logged_step = self._store.new_run("forerun", self._run.path.resolve().name, tags), -1
            write_record(_MlflowRunRecord(run_id=run_id), link)
        self._store.log_job(run_id, identity.job)
        return run_id, logged_step

    def _send(self) -> None:
        from mlflow.entities import Metric, RunTag

        while unsent := self._unsent.copy():
            widest = max(len(values) for _, _, values in islice(unsent, _MAX_VALUES_PER_REQUEST))
            steps = list(islice(unsent, max(1, _MAX_VALUES_PER_REQUEST // (widest + 1))))
            metrics = [Metric(key, value, at, step) for step, at, values in steps for key, value in values.items()]
            self._store.client.log_batch(self._id, metrics, tags=[RunTag("forerun.last_step", str(steps[-1][0]))])
            for _ in steps:
                self._unsent.popleft()

    def _send_periodically(self) -> None:
        warned = False
        while not self._closing.wait(_SEND_EVERY_SECONDS):
            try:
                with self._store.translate_errors():
                    self._send()
            except RunFailedError as error:
                if not warned:
                    self._listener.say(f"{error} Training continues, and the metrics are sent once it responds.")
                warned = True

    def close(self, status: Status, summary: dict[str, Any]) -> None:
        from mlflow.entities import Metric

        self._closing.set()
        self._thread.join()
        run, client, values, now = self._run, self._store.client, summary_scalars(summary), int(1000 * time.time())
        try:
            with self._store.translate_errors():
                self._send()
                client.log_batch(self._id, [Metric(key, value, now, summary["steps"]) for key, value in values.items()])
                client.log_artifact(self._id, str(run.job_file))
                if summary:  # without the samples and the examples, which quote the dataset
                    client.log_dict(self._id, summary | {"sample": None, "samples": []}, run.summary_file.name)
                    with TemporaryDirectory() as folder:
                        write_run_page([run], page := Path(folder, run.report_file.name), quotes_dataset=False)
                        client.log_artifact(self._id, str(page))
                client.set_terminated(self._id, status)
        except RunFailedError as error:
            self._listener.say(f"{error} The run folder has all the metrics.")
