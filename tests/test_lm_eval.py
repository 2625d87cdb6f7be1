"""Runs the fine-tuning guide's lm-eval commands, offline, on a tiny model and the guide's own task file."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from test_guides import GUIDES, blocks
from typer.testing import CliRunner

from forerun import workflow
from forerun.cli.commands import app
from forerun.export.loading import open_model
from forerun.runs.listener import SILENT

CHOICES = ["cat", "river bank", "seven"]
QUIZ = [{"question": f"Who sees {number}?", "choices": CHOICES, "answer": number % 3} for number in range(6)]


def log_likelihood(model, prompt, ending):
    ids = torch.tensor(model.tokenizer.encode_prompt(prompt + ending))
    with torch.no_grad():
        log_probabilities = model.decoder(ids[None, :-1]).value[0].log_softmax(1)
    first = len(model.tokenizer.encode_prompt(prompt))
    return log_probabilities.gather(1, ids[1:, None])[first - 1 :].sum().item()


@pytest.mark.slow
@pytest.mark.usefixtures("no_plots")
def test_lm_eval_scores_an_export_as_forerun_does(job):
    workflow.train(job, "runs/chat", ["model.context=64"])
    section = (GUIDES / "fine-tune.md").read_text().partition("## Run standard benchmarks")[2]
    Path("quiz.yaml").write_text(blocks(section, "yaml")[0])
    Path("quiz.jsonl").write_text("".join(json.dumps(record) + "\n" for record in QUIZ))
    commands = blocks(section, "bash")[0].replace("hellaswag,arc_easy", "quiz.yaml")
    _, export, lm_eval = map(shlex.split, commands.splitlines())
    assert CliRunner().invoke(app, export[1:], catch_exceptions=False).exit_code == 0

    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HOME": str(Path("hf").absolute())}
    subprocess.run([sys.executable, "-m", *lm_eval, "--log_samples"], check=True, env=os.environ | offline)

    model = open_model("runs/chat", SILENT)
    prompts = [f"Question: {record['question']}\nAnswer:" for record in QUIZ]
    ours = torch.tensor([[log_likelihood(model, prompt, f" {choice}") for choice in CHOICES] for prompt in prompts])
    (samples_file,) = Path("scores").rglob("samples_quiz*.jsonl")
    samples = map(json.loads, samples_file.read_text().splitlines())
    theirs = torch.tensor([[float(value) for value, _ in sample["filtered_resps"]] for sample in samples])
    torch.testing.assert_close(theirs, ours, atol=1e-3, rtol=0)
    (results_file,) = Path("scores").rglob("results*.json")
    accuracy = (ours.argmax(1) == torch.tensor([record["answer"] for record in QUIZ])).double().mean().item()
    assert json.loads(results_file.read_text())["results"]["quiz"]["acc,none"] == pytest.approx(accuracy)
