"""The folder of a sweep or a forecast: the job that it studies, its datasets, and the outcome of each run."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import xxhash
from filelock import FileLock, Timeout
from pydantic import BaseModel

from forerun.arch.presets import expand_model
from forerun.core.errors import InputError
from forerun.core.files import check_utf8
from forerun.core.weights_checksum import fingerprint_weights
from forerun.data import PreparedDataset
from forerun.data.variants import prepare_variant
from forerun.experiments.variants import Settings, folder_name
from forerun.job.load import Table, validate_job, with_settings
from forerun.job.resolved import ResolvedJob
from forerun.job.schema import Job
from forerun.plan.calibration.record import Calibration
from forerun.plan.predict import predict
from forerun.plan.records import Plan
from forerun.plan.resolve.sft import sized_for
from forerun.runs.folder import read_record, write_record
from forerun.runs.listener import SILENT, Listener
from forerun.runs.ranking import result_settings
from forerun.train.device import find_machine
from forerun.train.launch.checkpoint_models import with_exported_checkpoints
from forerun.train.launch.dataset import prepare_dataset, with_teachers_tokenizer, would_keep
from forerun.train.launch.preflight import Preflight, check_before_preparing, check_vocab
from forerun.train.launch.torchrun import Torchrun

Kind = Literal["sweep", "forecast"]
_RECORD, _LOCK = "experiment.json", ".lock"
_VALIDATION_ADVICE = "Set data.validation to text that is in none of the sources."
TOKENIZER_KEYS = {"model.vocab", "model.like", "model.weights", "data.tokenizer"}


class Outcome(BaseModel):
    status: Literal["finished", "stopped early", "failed", "interrupted"]
    val_loss: float | None = None
    copying_score: float | None = None
    error: str | None = None


class _Record(BaseModel):
    format_version: Literal[1] = 1
    kind: Kind
    job_fingerprint: str | None = None
    datasets: dict[str, str] = {}  # the fingerprint of the job's dataset, and those of its variants by name
    # What was chosen for the job. A length can follow from a measured speed, and must not change on resuming.
    chosen: Table = {}
    outcomes: dict[str, Outcome] = {}


@dataclass(frozen=True)
class PreparedJob:
    """A job whose dataset is prepared."""

    settings: Settings
    table: Table  # the keys that are set, with the prepared folder as the source
    prepared: PreparedDataset

    def changed(self, changes: Settings) -> "PreparedJob":
        return PreparedJob(self.settings, with_settings(self.table, changes), self.prepared)

    @property
    def job(self) -> Job:
        return validate_job(self.table, "the job")


class Experiment:
    def __init__(self, path: Path, record: _Record, given: Job, calibration: Calibration, listener: Listener) -> None:
        self.path, self.record, self.calibration, self.listener = path, record, calibration, listener
        self.machine = find_machine().with_gpus(given.cluster.gpus)
        self.given, self._datasets = given, dict[str, PreparedDataset]()
        self._exported_models: set[tuple[str | None, str | None]] = set()
        job = self._expanded(given)
        check_before_preparing(job.model_copy(update={"layout": Job().layout}), self.machine)
        fingerprint = self._fingerprint()
        if not any(path.glob("runs/*/metrics.jsonl")):
            self.record = _Record(kind=record.kind, job_fingerprint=fingerprint)
        # Preparing another dataset would replace the one that the runs need.
        elif record.job_fingerprint != fingerprint or not would_keep(path / "data", job.data, job.model):
            raise self._other_job()
        self.prepared = self._recorded("", prepare_dataset(job.data, job.model, path / "data", listener))

    def _fingerprint(self) -> str:
        """Of the keys that decide a result, or a value that Forerun chooses. Models are known by their content."""
        job = self._exported(self.given)
        train, cluster = job.train, job.cluster
        keys = result_settings(job) | {
            key: name and fingerprint_weights(name)
            for key, name in (("model.weights", job.model.weights), ("train.teacher", train.teacher))
        }
        limits = [train.max_hours, train.max_cost and [train.max_cost, cluster.price_per_gpu_hour]]
        return xxhash.xxh3_64_hexdigest(json.dumps([keys, limits, cluster.accelerator, cluster.gpus]).encode())

    def _other_job(self) -> InputError:
        return InputError(f"{self.path} holds a {self.record.kind} of another job or dataset. Choose another --out.")

    def _recorded(self, name: str, prepared: PreparedDataset) -> PreparedDataset:
        if self.record.datasets.setdefault(name, prepared.fingerprint) != prepared.fingerprint:
            raise self._other_job()
        self.save()
        return prepared

    def save(self) -> None:
        write_record(self.record, self.path / _RECORD)

    def run_path(self, name: str) -> Path:
        return self.path / "runs" / name

    def _exported(self, job: Job) -> Job:
        models = job.model.weights, job.train.teacher
        may_reuse = bool(self.record.outcomes) or models in self._exported_models
        self._exported_models.add(models)
        return with_exported_checkpoints(job, self.path / "initial", may_reuse, self.listener)

    def _expanded(self, job: Job) -> Job:
        return with_teachers_tokenizer(job.model_copy(update={"model": expand_model(job.model)}))

    def variant(self, settings: Settings) -> PreparedJob:
        """Each distinct dataset is prepared once, with the job's own validation set."""
        given = self.given.model_dump(mode="json", exclude_unset=True, exclude_none=True)
        job = self._exported(validate_job(with_settings(given, settings), "--vary"))
        own = {key: value for key, value in settings.items() if key.startswith("data.") or key in TOKENIZER_KEYS}
        prepared, expanded = self.prepared, self._expanded(job)
        if own and (name := folder_name(own)) not in self._datasets:
            self._datasets[name] = self._recorded(name, self._prepare(expanded, set(own), name))
        prepared = self._datasets[name] if own else prepared
        check_vocab(expanded, prepared, explicit=bool(job.model.vocab or job.model.weights))
        # A DiLoCo store belongs to the real run.
        table = job.model_dump(mode="json", exclude_unset=True, exclude_none=True, exclude={"diloco"})
        return PreparedJob(settings, table | {"data": {"sources": [str(prepared.folder)]}}, prepared)

    def _prepare(self, job: Job, changed: set[str], name: str) -> PreparedDataset:
        (out := self.path / "datasets" / name).parent.mkdir(exist_ok=True)
        if not changed & TOKENIZER_KEYS:
            keys = {key.removeprefix("data.") for key in changed}
            return prepare_variant(self.prepared, job.data, keys, out, self.listener.stage, _VALIDATION_ADVICE)
        if changed - TOKENIZER_KEYS:
            raise InputError(
                f"{' and '.join(sorted(changed))} change both the tokenizer and the text. Vary one at once."
            )
        return prepare_dataset(job.data, job.model, out, SILENT)

    def preflight(self, variant: PreparedJob) -> tuple[Job, Preflight]:
        job, text = sized_for(self._expanded(variant.job), variant.prepared)
        return job, Preflight(self.machine, text, self.calibration)

    def resolved(self, variant: PreparedJob) -> ResolvedJob:
        """As `train` would resolve it on this machine."""
        job, preflight = self.preflight(variant)
        return preflight.resolved(job)

    def plan(self, variant: PreparedJob, resolved: ResolvedJob) -> Plan:
        return predict(resolved, self.preflight(variant)[1].hardware(resolved), self.calibration, advise=False)


@contextmanager
def open_experiment(
    kind: Kind, path: Path, given: Job, calibration: Calibration, listener: Listener
) -> Iterator[Experiment]:
    if Torchrun.find():
        raise InputError(f"A {kind} starts its own processes, on one machine. Run it without torchrun.")
    check_utf8(path.absolute())
    if path.exists() and not (path / _RECORD).exists() and (path.is_file() or set(path.iterdir()) - {path / _LOCK}):
        raise InputError(f"{path} exists, and holds no {kind}. Choose a new or empty --out.")
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path / _LOCK).acquire(timeout=0)
    except Timeout as error:
        raise InputError(f"{path} is in use by another process. Wait for it, or choose another --out.") from error
    with lock:
        if not (path / _RECORD).exists():
            write_record(_Record(kind=kind), path / _RECORD)
        if (record := read_record(_Record, path / _RECORD)).kind != kind:
            raise InputError(f"{path} holds a {record.kind}. Choose another --out.")
        yield Experiment(path, record, given, calibration, listener)
