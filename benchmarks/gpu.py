"""The GPU tests and benchmarks in under eight minutes, with no download: `make gpu`.

Contenders run one after another, since their states do not fit on the GPU together.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from functools import partial
from typing import Any

import torch

from benchmarks.contenders import Forerun, Remote, Transformers, job_of, random_rows
from benchmarks.targets import Result, report
from benchmarks.throughput import SAME_MATHEMATICS
from forerun.arch import flops_per_token
from forerun.arch.presets import expand_model
from forerun.job.load import validate_job
from forerun.job.lr_schedule import learning_rate
from forerun.job.resolved import ResolvedJob
from forerun.plan.calibration.record import Calibration
from forerun.plan.resolve.defaults import DatasetSize
from forerun.train.device import find_machine, find_peak
from forerun.train.launch.preflight import Preflight

DENSE_1_3B = {"layers": 24, "hidden": 2048, "heads": 16, "kv_heads": 16, "ffn_hidden": 5504, "vocab": 50304}
DENSE_1_3B |= {"tied": True, "qk_norm": False}
MOE_3B = {"layers": 14, "hidden": 2048, "heads": 16, "kv_heads": 4, "vocab": 32768}
MOE_3B |= {"moe": {"experts": 32, "top_k": 4, "expert_hidden": 1024}}
DENSE_WIDE = {"layers": 8, "hidden": 4096, "heads": 32, "kv_heads": 8, "ffn_hidden": 14336, "vocab": 32768}
# 6.4B parameters, whose state is 72 GiB.
MOE_6B = {"layers": 24, "hidden": 2560, "heads": 20, "kv_heads": 4, "vocab": 32768}
MOE_6B |= {"moe": {"experts": 22, "top_k": 4, "expert_hidden": 1280, "shared_hidden": 3840}}
LLAMA_8B = {"like": "llama-3.1-8b"}
_SMOLLM2_135M = {"layers": 30, "hidden": 576, "heads": 9, "kv_heads": 3, "ffn_hidden": 1536, "vocab": 49152}
_SMOLLM2_135M |= {"tied": True, "qk_norm": False}
_TRAIN = {"steps": 1000, "seq_len": 2048, "precision": "bf16"}
_TIME_LIMIT_SECONDS = 470
_TIMED_STEPS = 2


def tokens_per_s(kind: type, job: ResolvedJob, *arguments: Any) -> float:
    return rate_and_peak(kind, job, *arguments)[0]


def rate_and_peak(kind: type, job: ResolvedJob, *arguments: Any, **options: str) -> tuple[float, int]:
    contender = Remote(kind, job, partial(random_rows, job), *arguments, **options)
    try:
        contender.train(1)
        seconds = statistics.median(contender.train(1) for _ in range(_TIMED_STEPS))
        rate = job.train.global_batch * job.train.seq_len / seconds
        print(f"{kind.__name__}: {rate:,.0f} tokens/s, {contender.peak_bytes()[0] / 2**30:.1f} GiB", flush=True)
        return rate, contender.peak_bytes()[0]
    finally:
        contender.close()


def dense(model: dict[str, Any], train: dict[str, Any]) -> list[Result]:
    train = train | SAME_MATHEMATICS | {"global_batch": 96}
    ours = tokens_per_s(Forerun, job_of(model, train | {"micro_batch": 12}))
    job = job_of(model, train | {"micro_batch": 6})  # its activations and logits take twice the room
    rate_of_step = partial(learning_rate, job.train)
    theirs = max(tokens_per_s(Transformers, job, None, rate_of_step, compiled) for compiled in (False, True))
    return [
        Result("1.3B dense: tokens/s", ours, 55_000),
        Result("1.3B dense: against transformers", ours / theirs, 1.3),
    ]


def moe(model: dict[str, Any], train: dict[str, Any]) -> list[Result]:
    """With the defaults: Muon, document masks, the balance loss and the planner's micro-batch."""
    job, machine = chosen_job(model, train | {"optimizer": "muon", "global_batch": 256}, {"dp": 1}), find_machine()
    peak = find_peak(machine.kind, machine.name, job.train.precision)
    mfu = tokens_per_s(Forerun, job) * flops_per_token(job.shape, job.train.seq_len) / peak.flops_per_s
    return [Result("3B MoE: MFU in percent, causal", 100 * mfu, 40, detail=f"of {peak.description}")]


def offload(large: dict[str, Any], fitting: dict[str, Any], train: dict[str, Any]) -> list[Result]:
    """Against the same blocks in a model shallow enough to fit, by FLOP/s."""
    offloaded, on_device = (
        tokens_per_s(Forerun, job) * flops_per_token(job.shape, job.train.seq_len)
        for job in offload_jobs(large, fitting, train)
    )
    return [Result("6B MoE: percent that offload costs", 100 * (1 - offloaded / on_device), 10, at_most=True)]


def offload_jobs(large: dict[str, Any], fitting: dict[str, Any], train: dict[str, Any]) -> list[ResolvedJob]:
    """The planner chooses the large model's micro-batch and recompute, and the other takes the same."""
    offloaded = chosen_job(large, train, {"dp": 1, "offload": "optimizer"})
    layout = {"dp": 1, "offload": "none", "recompute": offloaded.layout.recompute}
    return [offloaded, chosen_job(fitting, train | {"micro_batch": offloaded.train.micro_batch}, layout)]


def fp8(model: dict[str, Any], train: dict[str, Any], **fp8_keys: Any) -> list[Result]:
    plain, narrow = (
        tokens_per_s(Forerun, job_of(model, train | keys)) for keys in ({}, {"precision": "fp8"} | fp8_keys)
    )
    return [Result("Width 4,096: FP8 against BF16", narrow / plain, 1.25)]


def lora(model: dict[str, Any], train: dict[str, Any]) -> list[Result]:
    """Beside compiled transformers with PEFT in BF16, at one sequence per micro-batch and with no recompute."""
    job = chosen_job(model, train | SAME_MATHEMATICS | {"micro_batch": 1}, {"dp": 1, "recompute": "none"}, {})
    our_rate, our_bytes = rate_and_peak(Forerun, job)
    rate, peak_bytes = rate_and_peak(Transformers, job, None, partial(learning_rate, job.train), True, dtype="bfloat16")
    return [
        Result(f"{model['like']} with LoRA: tokens/s against PEFT", our_rate / rate, 1.5),
        Result("Its peak memory against PEFT", our_bytes / peak_bytes, 0.6, at_most=True),
    ]


def qlora(model: dict[str, Any], train: dict[str, Any]) -> list[Result]:
    job = chosen_job(model, train | {"micro_batch": 1}, {"dp": 1, "recompute": "full"}, {"quantize": "nf4"})
    peak_gib, planned_gib = rate_and_peak(Forerun, job)[1] / 2**30, _forecaster().checked_plan(job).peak_mem_gib
    return [Result(f"{model['like']} in NF4: GiB allocated", peak_gib, 10, True, f"the plan says {planned_gib:.1f}")]


def graphs(model: dict[str, Any], train: dict[str, Any]) -> list[Result]:
    replayed, launched = (
        tokens_per_s(Forerun, chosen_job(model, train | {"cuda_graphs": on}, {"dp": 1}, {})) for on in (True, False)
    )
    return [Result("135M with LoRA: CUDA graphs against none", replayed / launched, 2)]


def planned(model: dict[str, Any], train: dict[str, Any]) -> list[Result]:
    """The uncalibrated plan against the run, at the micro-batch that the planner chose."""
    job = chosen_job(model, train, {"dp": 1})
    plan, (rate, peak_bytes) = _forecaster().checked_plan(job), rate_and_peak(Forerun, job)
    pairs = {"memory": (plan.peak_mem_gib, peak_bytes / 2**30, 10), "tokens/s": (plan.tokens_per_s, rate, 16)}
    return [
        Result(
            f"Plan: percent off in {name}", 100 * abs(ours / found - 1), most, True, f"{ours:,.1f} against {found:,.1f}"
        )
        for name, (ours, found, most) in pairs.items()
    ]


def _forecaster() -> Preflight:
    return Preflight(find_machine(), DatasetSize(10**12, 1), Calibration())


def chosen_job(
    model: dict[str, Any], train: dict[str, Any], layout: dict[str, Any], lora: dict[str, Any] | None = None
) -> ResolvedJob:
    job = validate_job({"model": model, "train": train, "layout": layout, "lora": lora}, "the benchmark")
    return _forecaster().resolved(job.model_copy(update={"model": expand_model(job.model)}))


BENCHMARKS = {
    "dense": partial(dense, DENSE_1_3B, _TRAIN),
    "moe": partial(moe, MOE_3B, _TRAIN),
    "plan": partial(planned, DENSE_1_3B, _TRAIN | {"global_batch": 96}),
    "fp8": partial(fp8, DENSE_WIDE, _TRAIN | {"global_batch": 64, "micro_batch": 8}),
    "lora": partial(lora, LLAMA_8B, _TRAIN | {"seq_len": 4096, "global_batch": 4}),
    "qlora": partial(qlora, LLAMA_8B, _TRAIN | {"seq_len": 4096, "global_batch": 4}),
    "graphs": partial(graphs, _SMOLLM2_135M, _TRAIN | {"seq_len": 1024, "global_batch": 8}),
    "offload": partial(offload, MOE_6B, MOE_6B | {"layers": 8}, _TRAIN | {"global_batch": 256}),
}


def _run_part(name: str, seconds: float) -> int:
    """In a process group of its own, so that a part that fails or overruns leaves the GPU to the next."""
    command = ["pytest", "-q", "tests/gpu"] if name == "tests" else ["benchmarks.gpu", "--here", name]
    with subprocess.Popen([sys.executable, "-m", *command], start_new_session=True) as process:
        try:
            return process.wait(max(seconds, 0))
        except (subprocess.TimeoutExpired, KeyboardInterrupt):
            os.killpg(process.pid, 9)
            print(f"{name}: stopped before its end. `make gpu ARGS={name}` runs it alone.")
            return 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["tests", *BENCHMARKS], help=f"tests, {', '.join(BENCHMARKS)}")
    parser.add_argument("--here", choices=BENCHMARKS, help="run one benchmark in this process, with no time limit")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("No GPU is visible, so nothing was measured.")
    if options.here:
        sys.exit(report(BENCHMARKS[options.here]()))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    deadline = time.monotonic() + _TIME_LIMIT_SECONDS
    sys.exit(max([_run_part(part, deadline - time.monotonic()) for part in options.parts]))
