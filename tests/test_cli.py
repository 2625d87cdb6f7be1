import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from forerun.cli.commands import app

pytestmark = pytest.mark.usefixtures("no_plots")


def forerun(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


@pytest.mark.slow
def test_json_is_alone_on_standard_output(job):
    result = forerun("train", job, "--json", "--set", "train.steps=3")
    assert (result.exit_code, json.loads(result.stdout)["steps"]) == (0, 3)
    for shown in ("loss", "tokens/s", "MFU", "left"):
        assert shown in result.stderr
    one, two = (
        json.loads(forerun("eval", "runs/tiny", "--json", "--text", *["text.jsonl"] * n).stdout) for n in (1, 2)
    )
    assert two["documents"] == 2 * one["documents"] == 240
    assert json.loads(forerun("generate", "runs/tiny", "[red]", "--json").stdout)["prompt"] == "[red]"
    assert json.loads(forerun("prepare", job, "--out", "data", "--json").stdout)["documents_in"] == 120


@pytest.mark.slow
def test_a_run_ends_with_a_sample_and_the_reports_path(job):
    output = forerun("train", job).stdout
    assert output.index("Sample") < output.index("runs/tiny/report.html")
    assert forerun("generate", "runs/tiny", "\x1b[2J[bold]", "--max-tokens", 1).stdout.startswith("\ufffd[2J[bold]")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["train", "absent.toml"], 2, "absent.toml"),
        (["train", "text.jsonl"], 2, "[data] sources"),
        (["train", "tiny.toml", "--set", "steps"], 2, "section.key=value"),
        (["train", "tiny.toml", "--out", "text.jsonl"], 2, "is a file"),
        (["train", "tiny.toml", "--set", "train.lr=1e30"], 1, "train.lr"),
        (["generate", "./absent/", "a"], 2, "not a folder"),
        (["generate", "any", "\udcff"], 2, "UTF-8"),
        (["report", "."], 2, "not a run folder"),
        (["init", "nothing"], 2, "dense"),
    ],
)
def test_failures_have_a_status_and_a_message(job, arguments, status, message):
    result = forerun(*arguments)
    assert (result.exit_code, result.stdout) == (status, "")
    assert message in result.stderr


@pytest.mark.slow
def test_commands_that_do_not_compute_start_without_torch(job):
    script = (
        "import sys; from forerun import workflow; import forerun.cli.commands;"
        "workflow.init(); workflow.prepare('tiny.toml'); print('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "False\n"
