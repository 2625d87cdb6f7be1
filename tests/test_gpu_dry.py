"""The verdicts of `make gpu-dry`. The dry run itself needs a CUDA build of torch, and is not part of the tests."""

from dataclasses import replace

import pytest
from helpers import EXPERTS, tiny_job

from benchmarks.gpu_dry.cases import CASES, Case
from benchmarks.gpu_dry.checks import Trace, faults
from benchmarks.gpu_dry.null_cuda import GPUS
from forerun.job.load import validate_job

SOUND = Trace(
    job=tiny_job({"moe": EXPERTS}, precision="bf16"),
    planned_gib=10.0,
    allocated_gib=10.9,
    reserved_gib=12.0,
    host_gib=1.0,
    micro_batches=2,
    host_syncs=0,
    is_captured=False,
    graphs=3,
    recompiled_graphs=0,
    graph_breaks=[],
    communicator_splits=0,
)


@pytest.mark.parametrize(
    ("gpu", "changes", "expected"),
    [
        ("h100", {}, []),
        ("h100", {"allocated_gib": 11.1}, ["Peak memory"]),
        ("h100", {"allocated_gib": 8.9}, ["Peak memory"]),
        ("h100", {"graph_breaks": ["Tensor.item"]}, ["The graph"]),
        ("h100", {"recompiled_graphs": 1}, ["The second"]),
        ("h100", {"host_syncs": 1}, ["The host"]),
        ("a100", {"host_syncs": 4}, []),
        ("a100", {"host_syncs": 5}, ["The host"]),
    ],
)
def test_faults(gpu, changes, expected):
    found = faults(Case(gpu, "moe"), replace(SOUND, **changes))
    assert [" ".join(fault.split()[:2]) for fault in found] == expected


def test_the_cases_are_valid_jobs_and_cover_each_gpu_compiled_and_not():
    assert len({case.name for case in CASES}) == len(CASES)
    jobs = [
        validate_job({"model": case.model, "train": case.train, "layout": case.layout}, case.name) for case in CASES
    ]
    covered = {
        (case.gpu, bool(job.model.moe), job.train.compile is not False) for case, job in zip(CASES, jobs, strict=True)
    }
    assert covered == {(gpu, moe, compiled) for gpu in GPUS for moe in (False, True) for compiled in (False, True)}
