"""The pages of `plan`: of one job or a search, and of a table of runs."""

from pathlib import Path

from matplotlib.axes import Axes

from forerun.plan.table import scores_by_source
from forerun.report import plan_plots, plan_view
from forerun.report.page import inline_image, write_page
from forerun.report.plan_view import Json


def _images(plots: dict[str, Axes | None]) -> dict[str, str]:
    return {title: inline_image(axes) for title, axes in plots.items() if axes}


def write_plan_page(name: str, plan: Json, path: Path) -> None:
    plots: dict[str, Axes | None] = {}
    tables = {}
    if searched := "ranking" in plan:
        plots["Cost against time"] = plan_plots.options_plot(plan, "cost", "cost")
        plots["Energy against time"] = plan_plots.options_plot(plan, "energy_mwh", "MWh")
        if len(plan["options"]) > 1:
            tables["Options"] = plan_view.options_table(plan)
        if len(plan["ranking"]) > 1:
            plots["The best layouts, by rank"] = plan_plots.ranking_plot(plan)
            tables[f"The best layouts on {plan['winner']}"] = plan_view.ranking_table(plan)
    plots["Where a step's time goes"] = plan_plots.bars(plan["step_items"], "seconds", plan_view.seconds)
    plots["Memory of the fullest rank"] = plan_plots.bars(plan["memory_gib"], "GiB", plan_view.gib)
    sides = ("rows", "inputs", "outputs")
    matmuls = [
        [
            matmul["name"],
            " x ".join(f"{matmul[side]:,}" for side in sides),
            matmul["precision"],
            plan_view.seconds(matmul["seconds"]),
        ]
        for matmul in plan["matmuls"]
    ]
    write_page(
        "plan.html",
        path,
        name=name,
        warnings=[
            *plan["notes"],
            *(f"Left out: {option['name']}. {option['reason']}" for option in plan.get("refused", [])),
        ],
        verdict=plan_view.verdict(plan) if searched else "",
        headline=plan_view.headline(plan),
        tables=tables,
        images=_images(plots),
        details=plan_view.details(plan),
        late_tables={
            "Matmuls of a step, on the slowest rank": [["Weight", " x ".join(sides), "Precision", "Time"], *matmuls]
        },
        assumptions=plan["assumptions"],
    )


def write_table_page(name: str, rows: list[Json], path: Path) -> None:
    plots = {
        "Speed": plan_plots.scatter(rows, "tokens_per_s_per_gpu", "tokens/s a device"),
        "Peak memory": plan_plots.scatter(rows, "peak_mem_gib", "GiB"),
    }
    scores = scores_by_source(rows)
    tables = {"Mean absolute errors": plan_view.scores_table(scores)} if scores else {}
    empty = dict.fromkeys(("warnings", "verdict", "headline", "assumptions"), ())
    late_tables = {"Runs": plan_view.rows_table(rows)}
    write_page(
        "plan.html", path, name=name, tables=tables, images=_images(plots), details={}, late_tables=late_tables, **empty
    )
