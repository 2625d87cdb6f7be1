"""Checkpoints as models and as the start of a branch. The reference is always one plain run."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import losses_of, made_up_documents, metrics_of, write_documents

from forerun import workflow
from forerun.core.files import hash_file
from forerun.data import PreparedDataset, SequenceSampler
from forerun.runs.checkpoints import checkpoint_steps
from forerun.runs.folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_plots")

TRUNK = ["train.keep_every=5", "train.lr=0.01", "train.decay_fraction=0.25", "train.validate_every=5"]


@pytest.fixture
def trunk(job):
    workflow.train(job, out="trunk", overrides=TRUNK)
    return Path("trunk")


def contents(folder):
    return {path: hash_file(path) for path in folder.rglob("*") if path.is_file()}


def test_kept_checkpoints_outlast_a_change_of_the_key(trunk):
    assert checkpoint_steps(RunFolder(trunk)) == [5, 10, 12]
    workflow.train(trunk, overrides=["train.steps=21", "train.keep_every=0"])
    assert checkpoint_steps(RunFolder(trunk)) == [5, 10, 12, 18, 21]


def test_an_unchanged_branch_repeats_its_run_and_leaves_it_untouched(trunk):
    before = contents(trunk)
    summary = workflow.train("trunk@5", out="branch")
    assert losses_of(Path("branch")) == losses_of(trunk)
    assert hash_file(Path("branch/model/model.safetensors")) == before[trunk / "model/model.safetensors"]
    assert contents(trunk) == before
    assert summary["events"][0]["text"] == "Branched from trunk at step 5."
    assert workflow.train("trunk@5", out="branch") == summary
    shutil.rmtree(trunk)
    assert workflow.train("branch", overrides=["train.steps=13"])["steps"] == 13


def test_a_cool_down_equals_a_run_that_had_that_schedule_all_along(job, trunk):
    workflow.train("trunk@5", out="cooled", overrides=["train.steps=8"])
    assert [line["lr"] for line in metrics_of(Path("cooled"))[4:]] == pytest.approx([0.01, 0.0075, 0.005, 0.0025])
    same = [f"train.{key}={getattr(RunFolder(trunk).job().train, key)}" for key in ("momentum", "weight_decay")]
    workflow.train(job, out="plain", overrides=[*TRUNK, *same, "train.steps=8", "train.decay_fraction=0.375"])
    assert losses_of(Path("cooled")) == losses_of(Path("plain"))


def test_a_branch_with_another_batch_size_ends_at_the_same_tokens(trunk):
    summary = workflow.train("trunk@10", out="small", overrides=["train.global_batch=2"])
    assert (summary["steps"], summary["tokens"]) == (14, 12 * 4 * 32)
    assert workflow.train("small", overrides=[f"train.tokens={14 * 4 * 32}"])["tokens"] == 14 * 4 * 32


def test_a_branch_on_other_data_never_trains_on_the_validation_set(trunk):
    write_documents(Path("more.jsonl"), made_up_documents() + made_up_documents(30, seed=1))
    summary = workflow.train("trunk@5", out="mixed", overrides=["data.sources=more.jsonl"])
    held_out = len(list(PreparedDataset.open(trunk / "data").validation_records()))
    assert PreparedDataset.open(Path("mixed/data")).summary()["dropped"]["in_validation"] == held_out > 0
    assert RunFolder(Path("mixed")).validation_fingerprint() == RunFolder(trunk).validation_fingerprint()
    assert losses_of(Path("mixed"))[:5] == losses_of(trunk)[:5]
    assert losses_of(Path("mixed"))[5] != losses_of(trunk)[5]
    assert workflow.train("trunk@5", out="mixed", overrides=["data.sources=more.jsonl"]) == summary


@pytest.mark.parametrize(
    ("name", "out", "override", "message"),
    [
        ("trunk@5", None, "train.lr=0.1", "Give --out"),
        ("trunk@5", "trunk", "train.lr=0.1", "holds another run"),
        ("trunk@7", "new", "train.lr=0.1", "It has: 5, 10, 12"),
        ("trunk@12", "new", "train.lr=0.1", "train.steps=15"),
        ("trunk@5", "new", "train.optimizer=adamw", 'model.weights = "trunk@5"'),
        ("trunk@5", "new", "model.hidden=64", "cannot change model.hidden"),
    ],
)
def test_a_refused_branch_writes_nothing(trunk, name, out, override, message):
    before = contents(Path())
    with pytest.raises(workflow.InputError, match=message):
        workflow.train(name, out=out, overrides=[override])
    assert contents(Path()) == before


def test_a_checkpoint_is_a_job_s_weights_even_after_it_is_pruned(trunk):
    job = {"data": {"sources": "text.jsonl"}, "model": {"weights": "trunk@5"}, "lora": {"rank": 2}}
    job["train"] = {"steps": 2, "seq_len": 32, "global_batch": 4}
    planned = workflow.plan(job)
    summary = workflow.train(job, out="tuned")
    assert summary["initial_val_loss"] == pytest.approx(metrics_of(trunk)[4]["val_loss"], abs=1e-5)
    assert planned["params_total"] == summary["params_total"]
    shutil.rmtree(trunk / "checkpoints")
    assert workflow.train(job, out="tuned", overrides=["train.steps=3"])["steps"] == 3


def test_a_fraction_of_the_dataset_is_repeated_in_new_orders(trunk):
    prepared = PreparedDataset.open(trunk / "data")
    whole, quarter = (SequenceSampler(prepared, 32, 0, fraction) for fraction in (1, 0.25))
    count = -(-whole.sequences_per_epoch // 4)
    first, second = (quarter.rows(start, count)[0].tolist() for start in (0, count))
    assert first == whole.rows(0, count)[0].tolist() != second
    assert sorted(first) == sorted(second)
    job = {"data": {"sources": "trunk/data"}, "model": {"hidden": 32}}
    job["train"] = {"epochs": 2, "dataset_fraction": 0.25, "seq_len": 32, "global_batch": 4}
    assert workflow.train(job, out="part")["tokens"] == pytest.approx(prepared.train_tokens / 2, abs=4 * 32)
    assert json.loads(Path("part/run.json").read_text())["job"]["train"]["dataset_fraction"] == 0.25
