"""The entry points. Each returns what its command prints with `--json`."""

import time
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forerun.core.errors import InputError
from forerun.core.files import folder_written_whole
from forerun.core.hub import run_and_step
from forerun.core.os_errors import explained_failures
from forerun.job.data_spec import EXAMPLE_SOURCE, DataSpec
from forerun.job.load import JobSource, edits, job_name, job_source, load_job, override_list
from forerun.job.schema import Job
from forerun.runs.folder import RunFolder
from forerun.runs.forecast import read_forecast
from forerun.runs.listener import SILENT, Listener

if TYPE_CHECKING:
    from forerun.plan.calibration.record import Calibration

AnyPath = str | PathLike[str]
Paths = AnyPath | Sequence[AnyPath]
Json = dict[str, Any]
JobLike = AnyPath | Json  # a job file, a run folder, or a dict with the sections of a job file

_SHOWN_CHARACTERS = 4000
_TEMPLATES = Path(__file__).with_name("templates")


def path_list(paths: Paths) -> Sequence[AnyPath]:
    return [paths] if isinstance(paths, str | PathLike) else paths


@explained_failures()
def init(template: str = "dense", out: AnyPath | None = None) -> Path:
    templates = {path.stem: path for path in sorted(_TEMPLATES.iterdir())}
    if template == "arithmetic":
        from forerun.data.arithmetic_dataset import write_example

        if (folder := Path(out or template)).exists():
            raise InputError(f"{folder} exists already. Choose another name with --out.")
        with folder_written_whole(folder.absolute()) as written:
            write_example(written)
        return folder
    if template not in templates:
        raise InputError(
            f"There is no template {template!r}. These exist: arithmetic, {', '.join(templates)}. --out names the file."
        )
    path = Path(out or ("train.sbatch" if template == "slurm" else "job.toml"))
    if path.exists():
        raise InputError(f"{path} exists already. Choose another name with --out.")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(templates[template].read_bytes())
    return path


@explained_failures()
def train(
    job: JobLike | None = None,
    out: AnyPath | None = None,
    overrides: Sequence[str] = (),
    listener: Listener = SILENT,
    calibration: Paths = (),
    forecast: AnyPath | None = None,
) -> Json:
    """Prepare, train and report, or resume the run in `out`. A job given as RUN@STEP branches from that checkpoint."""
    started, source = time.perf_counter(), None if job in (None, "") else job_source(job)
    from forerun.inference.model_formats import Checkpoint

    origin, expected = None, read_forecast(Path(forecast)) if forecast else None
    if isinstance(source, Path) and (checkpoint := run_and_step(str(source))):
        if not out:
            raise InputError(f"{source} is a checkpoint. Give --out a new folder for the branch.")
        origin = Checkpoint(RunFolder(checkpoint[0]), checkpoint[1])
        given, run = load_job(None, overrides), RunFolder(Path(out))
    else:
        given, run = _job_and_run(source, Path(out) if out else None, overrides)
    from forerun.train.launch.driver import train_in

    measured = read_calibration(calibration, given)
    return train_in(run, given, measured, listener, started, origin=origin, forecast=expected)


def read_calibration(paths: Paths, job: Job) -> "Calibration":
    from forerun.plan.calibration.record import Calibration

    if not paths:
        return Calibration()  # without the imports that fitting needs
    from forerun.plan.calibration.sources import calibration_from

    return calibration_from([Path(path) for path in path_list(paths)], job.cluster.catalogue)


@explained_failures()
def rehearse(
    job: JobLike,
    out: AnyPath | None = None,
    overrides: Sequence[str] = (),
    listener: Listener = SILENT,
    calibration: Paths = (),
    steps: int | None = None,
    compare: Sequence[str] = (),
) -> Json:
    """Run a slice of the job here, and correct its plan. Each of `compare` is a variant's overrides."""
    started, source = time.perf_counter(), job_source(job)
    given, folder = read_job(source, overrides), Path(out or Path("runs", f"{job_name(source)}-rehearsal"))
    if steps is not None and steps < 2:
        raise InputError(f"--steps {steps} is too few: the first step only warms up.")
    if compare:
        from forerun.train.rehearsal.variants import rehearse_variants

        options = [
            *(f"--calibration={one}" for one in path_list(calibration)),
            *([f"--steps={steps}"] if steps else []),
        ]
        return rehearse_variants(source, folder, override_list(overrides), compare, options, listener)
    from forerun.train.rehearsal.run import rehearse_in

    return rehearse_in(RunFolder(folder), given, steps, read_calibration(calibration, given), listener, started)


def read_job(source: JobSource | None, overrides: Sequence[str]) -> Job:
    is_run = isinstance(source, Path) and (run := RunFolder(source)).exists()
    return load_job(run.job_file if is_run else source, overrides)


def _job_and_run(job: JobSource | None, out: Path | None, overrides: Sequence[str]) -> tuple[Job, RunFolder]:
    if isinstance(job, Path) and job.name == "job.toml" and RunFolder(job.parent).exists():
        job = job.parent
    if isinstance(job, Path) and (run := RunFolder(job)).exists():
        if not run.has_started() or (out and out.resolve() != job.resolve()):
            return load_job(run.job_file, overrides), RunFolder(out or job)
        # Only what was edited counts as given, so that the layout is chosen anew for this machine.
        return load_job(None, overrides, edits(run.job(), load_job(run.job_file))), run
    if job is not None:
        return load_job(job, overrides), RunFolder(out or Path("runs", job_name(job)))
    if out and RunFolder(out).has_started():
        return load_job(None, overrides), RunFolder(out)
    return load_job(None, overrides, {"data": {"sources": [EXAMPLE_SOURCE]}}), RunFolder(out or Path("runs/example"))


@explained_failures()
def prepare(
    job: JobLike, out: AnyPath | None = None, overrides: Sequence[str] = (), listener: Listener = SILENT, show: int = 0
) -> Json:
    """With `show`, the result has that many `examples`, as the model sees them."""
    from forerun.arch.presets import expand_model
    from forerun.data.examples import examples_of
    from forerun.train.launch.dataset import DATA_PAGE, prepare_dataset, with_teachers_tokenizer

    given = with_teachers_tokenizer(load_job(source := job_source(job), overrides))
    folder = Path(out or Path("runs", f"{job_name(source)}-data"))
    if (run := RunFolder(folder.resolve().parent)).exists() and run.has_started() and folder.resolve() == run.data:
        raise InputError(f"{folder} is the dataset of a run. Choose another --out.")
    prepared = prepare_dataset(given.data, expand_model(given.model), folder, listener)
    page = prepared.folder / DATA_PAGE
    examples = {"examples": examples_of(prepared, show, _SHOWN_CHARACTERS)} if show > 0 else {}
    return (
        prepared.summary() | {"folder": str(prepared.folder), "report": str(page) if page.exists() else None} | examples
    )


@explained_failures()
def report(runs: Paths, out: AnyPath | None = None) -> Path:
    """One run's page, or several runs overlaid."""
    from forerun.report.run_page import write_run_page

    folders = [RunFolder(Path(run)) for run in path_list(runs)]
    page = Path(out) if out else folders[0].report_file if len(folders) == 1 else Path("comparison.html")
    if page.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {page} should name an .html file.")
    write_run_page(folders, page)
    return page


def data_of(text: Paths, overrides: Sequence[str]) -> DataSpec:
    return load_job(None, overrides, {"data": {"sources": [str(name) for name in path_list(text)]}}).data
