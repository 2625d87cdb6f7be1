"""`forerun export`, `promote`, `rollback`, `serve` and `drift`."""

from pathlib import Path
from typing import Annotated

import typer

from forerun import workflow
from forerun.cli.shell import AsJson, Model, command_group, print_path, working

app = command_group()


@app.command()
def export(model: Model, out: Annotated[Path, typer.Option(help="A new folder.")], as_json: AsJson = False) -> None:
    """Write a Hugging Face folder, from an unfinished run's last checkpoint too."""
    with working() as listener:
        path = workflow.export(model, out, listener)
    print_path(path, as_json)
