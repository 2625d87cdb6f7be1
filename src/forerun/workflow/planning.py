"""`plan`, for a job or a table of runs. Each function returns what its command prints with `--json`."""

from collections.abc import Sequence
from pathlib import Path

from forerun.job.errors import InputError
from forerun.job.failures import explained_failures
from forerun.job.load import load_job
from forerun.runs.folder import RunFolder
from forerun.runs.listener import SILENT, Listener
from forerun.workflow.commands import AnyPath, Json, Paths, job_path, read_calibration


@explained_failures()
def plan(
    job: AnyPath,
    overrides: Sequence[str] = (),
    calibration: Paths = (),
    search: bool = False,
    out: AnyPath | None = None,
    listener: Listener = SILENT,
) -> Json:
    """`job` is a job file or a run folder. A search writes the winning job and a page; a plan, a page if asked."""
    path = job_path(job)
    given = load_job(run.job_file if (run := RunFolder(path)).exists() else path, overrides)
    measured = read_calibration(calibration, given)
    if search:
        from forerun.workflow.planning_search import search_and_write

        return search_and_write(given, measured, path, Path(out) if out else None, listener)
    from forerun.workflow.planning_one import plan_job

    result = plan_job(given, measured).model_dump(mode="json")
    if out:
        from forerun.report.plan_page import write_plan_page

        page = page_path(Path(out))
        write_plan_page(path.stem, result, page)
        result["report"] = str(page)
    return result


@explained_failures()
def plan_table(
    table: AnyPath, overrides: Sequence[str] = (), calibration: Paths = (), out: AnyPath | None = None
) -> list[Json]:
    """Of `overrides`, only cluster.catalogue applies."""
    from forerun.plan.published import read_runs
    from forerun.plan.table import predict_table

    if others := [override for override in overrides if override.partition("=")[0].strip() != "cluster.catalogue"]:
        raise InputError(f"--set {others[0]}: a table's rows describe themselves. Only cluster.catalogue can be set.")
    given = load_job(None, overrides)
    rows = predict_table(read_runs(Path(table), given.cluster.catalogue), read_calibration(calibration, given))
    if out:
        from forerun.report.plan_page import write_table_page

        write_table_page(Path(table).name, rows, page_path(Path(out)))
    return rows


def page_path(out: Path) -> Path:
    if out.suffix.lower() in (".html", ".htm"):
        return out
    if out.suffix and not out.is_dir():
        raise InputError(f"--out {out} should name an .html file or a folder.")
    return out / "plan.html"
