"""Offload against no offload. Without a GPU, device and host are separate tensors in one memory."""

import time
import weakref
from dataclasses import replace

import pytest
import torch
from helpers import LAPTOP, VARIANTS, losses_of, new_learner, take_step, tiny_job, uneven_batch
from torch.multiprocessing.reductions import StorageWeakRef

from forerun import workflow
from forerun.counts import state_bytes
from forerun.counts.memory import UPDATE_CHUNK_VALUES, resident_bytes
from forerun.job import host_memory
from forerun.parallel.host_link import HostLink
from forerun.train.residence import OnHost, Streamed

MODEL = VARIANTS["dots1"]


def trained(layout, **train):
    job = tiny_job(MODEL, layout, clip_norm=0.05, **train)
    learner = new_learner(job)
    norms = [take_step(learner, job, step).grad_norm.item() for step in range(1, 6)]
    assert min(norms) > 0.05
    return learner, norms, {name: part.tensor for name, part in learner.parts().items()}


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
@pytest.mark.parametrize("micro_batch", [8, 2])
@pytest.mark.parametrize(
    "layout",
    [
        {"offload": "optimizer", "offload_update": "host"},
        {"offload": "optimizer", "offload_update": "device"},
        {"offload": "all"},
        {"offload": "all", "recompute": "full"},
    ],
    ids=str,
)
def test_weights_moments_and_norms_are_those_without_offload(monkeypatch, layout, micro_batch, optimizer):
    monkeypatch.setitem(UPDATE_CHUNK_VALUES, "cpu", 1536)
    _, expected_norms, expected = trained({}, optimizer=optimizer, micro_batch=micro_batch)
    learner, norms, found = trained(layout, optimizer=optimizer, micro_batch=micro_batch)
    assert norms == pytest.approx(expected_norms, rel=1e-5)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    assert all(piece.resident.equal(piece.value) for piece in learner.model.pieces)


def test_sums_are_the_same_without_the_adding_thread(monkeypatch):
    results = []
    for threads in (1, 2):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(trained({"offload": "optimizer"}, micro_batch=2)[2])
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_in_bf16_the_device_holds_only_bf16_weights_and_the_host_sums_in_fp32():
    job = tiny_job(MODEL, {"offload": "optimizer"}, precision="bf16", micro_batch=1)
    learner, plain = new_learner(job), new_learner(tiny_job(MODEL, precision="bf16", micro_batch=1))
    for one in (learner, plain):
        one.stepper.forward_backward(uneven_batch(job))
    parameters = list(learner.model.stages[0].parameters())
    assert all(parameter.grad is None for parameter in parameters)
    assert sum(parameter.nbytes for parameter in parameters) == resident_bytes(
        job.shape, job.layout, 24, job.layout.place_of(0), 2
    )
    assert learner.updater.state_bytes() == state_bytes(job.shape, "muon")
    for piece, expected in zip(learner.model.pieces, plain.model.pieces, strict=True):
        assert piece.value.equal(expected.value)
        assert (piece.grad - expected.grad).norm() < 0.01 * expected.grad.norm()
    # Sums of eight BF16 gradients have more digits than BF16 holds.
    assert any(not piece.grad.equal(piece.grad.bfloat16().float()) for piece in learner.model.pieces)


@pytest.mark.parametrize(("update", "bytes_a_weight"), [("host", 4), ("device", 16 + 12)])
def test_the_bytes_moved_by_hand(update, bytes_a_weight):
    job = tiny_job(layout={"offload": "optimizer", "offload_update": update}, optimizer="adamw", micro_batch=4)
    learner = new_learner(job)
    before = learner.model.link.totals()[0]
    take_step(learner, job, 1)
    weights = sum(piece.box.values for piece in learner.model.pieces)
    assert learner.model.link.totals()[0] - before == (2 * 4 + bytes_a_weight) * weights


@pytest.mark.parametrize(("offload", "most_alive"), [("optimizer", 6), ("all", 1)])
def test_parked_activations_leave_the_device(offload, most_alive):
    job = tiny_job({"layers": 6}, {"offload": offload})
    learner, storages = new_learner(job), []
    (stage,) = learner.model.stages
    for block in stage.layers.values():
        block.post_attention_layernorm.register_forward_hook(
            lambda _, __, y: storages.append(StorageWeakRef(y.untyped_storage()))
        )
    loss, _ = learner.objective(stage, uneven_batch(job).planes_3bt)
    assert sum(not storage.expired() for storage in storages) == most_alive
    loss.backward()
    assert all(storage.expired() for storage in storages)


def test_parking_uses_its_host_buffers_again(monkeypatch):
    job = tiny_job(MODEL, {"offload": "all"}, micro_batch=2)
    learner, buffers, allocate = new_learner(job), [], HostLink.allocate
    monkeypatch.setattr(
        HostLink, "allocate", lambda *arguments: (buffers.append(weakref.ref(b := allocate(*arguments))), b)[1]
    )
    for step in (1, 2, 3):
        take_step(learner, job, step)
    assert sum(buffer() is not None for buffer in buffers) == job.shape.layers


def test_the_trial_sees_a_slow_link_and_changes_nothing(monkeypatch):
    job = tiny_job(MODEL, {"offload": "optimizer"})
    learner, begin = new_learner(job), HostLink._begin
    before = {name: part.tensor.clone() for name, part in learner.parts().items()}

    def slowly(link, copies, stream):
        time.sleep(sum(source.nbytes for _, source in copies) / 1e6)
        return begin(link, copies, stream)

    monkeypatch.setattr(HostLink, "_begin", slowly)
    muon, link = next(group for group in learner.updater._groups if group.muon), learner.model.link
    assert learner.updater.trial_seconds(muon, OnHost(link)) < learner.updater.trial_seconds(muon, Streamed(link))
    torch.testing.assert_close({name: part.tensor for name, part in learner.parts().items()}, before, atol=0, rtol=0)


@pytest.mark.usefixtures("no_plots")
def test_a_run_resumes_with_and_without_offload_and_reports_it(job, tmp_path):
    workflow.train(job, "plain", ["train.decay_fraction=0"])
    for steps, offload in ((4, "all"), (8, "none"), (12, "optimizer")):
        summary = workflow.train(
            job, "run", ["train.decay_fraction=0", f"train.steps={steps}", f"layout.offload={offload}"]
        )
    found, expected = ([loss for _, loss, _ in losses_of(tmp_path / run)] for run in ("run", "plain"))
    assert found == pytest.approx(expected, abs=1e-5)
    assert summary["offloaded_bytes"] > 8 * 8 * summary["params_total"]
    assert summary["offload"]["link_bytes_per_s"] > 0
    assert 0 < summary["offload"]["exposed_seconds"] < summary["seconds"]
    assert "computing stood still" in (tmp_path / "run/report.html").read_text()


def test_host_memory_is_checked_against_the_containers_limit_before_anything_is_built(job, tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(f"{94 * 2**30}\n")
    monkeypatch.setattr(host_memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Host", (), {"available": 2**41, "total": 2**41}))
    h100 = replace(LAPTOP, kind="cuda", name="NVIDIA H100 80GB HBM3", free_memory_bytes=79 * 2**30, fast_bf16=True)
    monkeypatch.setattr(
        "forerun.workflow.training.find_machine", lambda _: replace(h100, free_host_bytes=host_memory.free_host_bytes())
    )
    job.write_text('[data]\nsources = ["text.jsonl"]\n[model]\nlike = "llama-3.1-8b"\n[train]\nsteps = 1\n')
    with pytest.raises(workflow.InputError, match=r"(?s)host memory.* 9[0-3]\.\d"):
        workflow.train(job, "run", ["layout.offload=optimizer", "layout.dp=1"])
