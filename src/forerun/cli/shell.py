"""What all commands share: common options, printing, and turning errors into an exit status."""

import json
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from forerun import workflow
from forerun.cli.progress import printable, terminal_listener

Result = TypeVar("Result")

Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="SECTION.KEY=VALUE", help="Override a job key. Repeatable.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON value on standard output, and nothing else.")]
Calibrations = Annotated[
    list[Path] | None,
    typer.Option(help="A run folder, calibration.json, nccl-tests output or a CSV file of runs. Repeatable."),
]
Model = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run folder, RUN@STEP, RUN@best, a Hugging Face folder or a hub id.")
]


def command_group(**settings: Any) -> typer.Typer:
    return typer.Typer(
        no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None, **settings
    )


@contextmanager
def working() -> Iterator[workflow.Listener]:
    try:
        with terminal_listener() as listener:
            yield listener
    except (workflow.InputError, workflow.RunFailedError) as error:
        typer.echo(printable(f"error: {error}"), err=True)
        raise typer.Exit(2 if isinstance(error, workflow.InputError) else 1) from error
    except workflow.StoppedBySignalError as error:
        typer.echo(str(error), err=True)
        raise typer.Exit(128 + error.number) from error
    except KeyboardInterrupt as error:
        typer.echo("Interrupted. Run the same command to resume from what was saved.", err=True)
        raise typer.Exit(128 + signal.SIGINT) from error


def print_result(result: Result, as_json: bool, describe: Callable[[Result], str]) -> None:
    typer.echo(json.dumps(result, indent=2) if as_json else printable(describe(result)))


def aligned(rows: list[list[str]], indent: str = "") -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        indent + "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
    ]


def print_path(path: Path, as_json: bool) -> None:
    print_result({"path": str(path)}, as_json, lambda _: f"Wrote {path}")
