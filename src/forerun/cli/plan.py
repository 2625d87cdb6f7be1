"""`forerun plan`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from forerun.cli.shell import AsJson, Calibrations, Overrides, aligned, command_group, print_result, working
from forerun.job.errors import InputError
from forerun.report import plan_view
from forerun.workflow import planning

app = command_group()


@app.command()
def plan(
    job: Annotated[Path | None, typer.Argument(help="A job file, or a run folder.")] = None,
    search: Annotated[
        bool, typer.Option("--search", help="Rank layouts and [search]'s options; write the winner.")
    ] = False,
    calibration: Calibrations = None,
    table: Annotated[Path | None, typer.Option(help="Predict and score a CSV file of runs, in place of JOB.")] = None,
    out: Annotated[
        Path | None, typer.Option(help="Where the page and a search's job go. Default: runs/JOB-plan.")
    ] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Predict a job's memory, time, energy and cost, before paying for it."""
    result: Any
    with working() as listener:
        if table and not (job or search):
            result = planning.plan_table(table, overrides or (), calibration or (), out)
        elif job and not table:
            result = planning.plan(job, overrides or (), calibration or (), search, out, listener)
        else:
            raise InputError("Give either a job file, or --table and a CSV file. `forerun init cluster` writes a job.")
    print_result(result, as_json, _describe_table if table else _describe_plan)


def _describe_plan(plan: dict[str, Any]) -> str:
    lines = []
    if "ranking" in plan:
        lines += [*aligned(plan_view.options_table(plan)), ""] if len(plan["options"]) > 1 else []
        lines += [f"Left out: {option['name']}. {option['reason']}" for option in plan["refused"]]
        lines += [*aligned(plan_view.ranking_table(plan)), ""] if plan["fits"] else []
        lines += [plan_view.verdict(plan), ""]
    else:
        for title, rows in plan_view.details(plan).items():
            lines += [title, *aligned([list(row) for row in rows], "  ")]
        lines += ["Assumed", *(f"  {assumption}" for assumption in plan["assumptions"]), ""]
    written = [(key.title(), plan[key]) for key in ("job", "report") if plan.get(key)]
    notes = [("Note", note) for note in plan["notes"]]
    return "\n".join([*lines, *(f"{label:<10}{text}" for label, text in [*plan_view.headline(plan), *notes, *written])])


def _describe_table(rows: list[dict[str, Any]]) -> str:
    from forerun.plan.table import scores_by_source

    scores = scores_by_source(rows)
    summary = ["", "Mean absolute errors", *aligned(plan_view.scores_table(scores))] if scores else []
    return "\n".join([*aligned(plan_view.rows_table(rows)), *summary])
