import json

import pytest
from plan_helpers import plan_of

from forerun import workflow
from forerun.fabric.nccl import fit_nccl_test, read_nccl_tests
from forerun.job.cluster_spec import ClusterSpec
from forerun.job.errors import InputError
from forerun.plan.calibrating import calibration_from
from forerun.plan.calibration import Calibration
from forerun.plan.hardware import hardware_of

H100 = hardware_of(ClusterSpec(accelerator="H100-SXM"))


def test_a_run_calibrates_its_own_plan_phase_by_phase(job, no_plots, tmp_path):
    summary = workflow.train(job, "run")
    plan = workflow.plan("run", calibration="run")
    assert plan["basis"] == "calibrated"
    assert "this shape" in plan["basis_reasons"][0]
    assert plan["tokens_per_s"] == pytest.approx(summary["tokens_per_s"], rel=0.01)
    assert plan["peak_mem_gib"] * 2**30 == pytest.approx(summary["peak_memory_bytes"], rel=0.01)
    for phase in ("start_up", "validation", "export"):
        assert plan["phase_seconds"][phase] == pytest.approx(summary["phase_seconds"][phase], rel=0.01)
    longer = workflow.plan("run", ["train.steps=1200"], "run")
    assert longer["phase_seconds"]["optimizer"] == pytest.approx(100 * plan["phase_seconds"]["optimizer"])

    calibration = calibration_from([tmp_path / "run"])
    calibration.save(saved := tmp_path / "calibration.json")
    assert Calibration.read(saved) == calibration
    on_gpus = plan_of(calibration=calibration)
    assert on_gpus.days == plan_of().days
    assert any("not applied" in note for note in on_gpus.notes)
    saved.write_text(json.dumps(json.loads(saved.read_text()) | {"format_version": 2}))
    with pytest.raises(InputError, match="format version 2"):
        calibration_from([saved])


@pytest.mark.parametrize("ranks", [8, 32])
def test_nccl_tests_set_the_links(tmp_path, ranks):
    lines = [f"#  Rank {rank} Group 0 Pid 1 on node{rank // 8} device {rank % 8}" for rank in range(ranks)]
    lines.append("# size count type redop root time algbw busbw #wrong time algbw busbw #wrong")
    for size in (2**power for power in range(20, 33)):
        seconds = 2e-4 + size / 20e9
        timing = (
            f"{1e6 * seconds:.1f} {size / seconds / 1e9:.2f} {size / seconds / 1e9 * 2 * (ranks - 1) / ranks:.2f} 0"
        )
        lines.append(f"{size} {size // 4} float sum -1 {timing} {timing}")
    (log := tmp_path / "nccl.txt").write_text("\n".join(lines))
    calibration = calibration_from([log])
    network = calibration.applied_to(H100).network(ranks)
    for size in (2**24, 2**30):
        assert network.seconds("all_reduce", size, ranks) == pytest.approx(2e-4 + size / 20e9, rel=0.05)
    assert plan_of(calibration=calibration).days > plan_of().days


def test_real_nccl_logs_are_reproduced(shared):
    for name in ("h100_efa_16gpu_allreduce_srun_prefix", "h100_tcpxo_16gpu_allgather", "a100_16gpu_allreduce_v2.17"):
        log = shared / "fabric/nccl" / f"{name}.txt"
        fit, network = fit_nccl_test(read_nccl_tests(log)[-1]), calibration_from([log]).applied_to(H100).network(16)
        assert network.seconds(fit.collective, 2**32, 16) == pytest.approx(fit.seconds(2**32), rel=0.2)


@pytest.mark.parametrize(
    ("name", "text"), [("a.json", "{}"), ("a.txt", "hello"), ("a.csv", "a,b\n1,2"), ("absent", None)]
)
def test_what_is_no_calibration_is_refused(tmp_path, name, text):
    if text:
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=name):
        calibration_from([tmp_path / name])
