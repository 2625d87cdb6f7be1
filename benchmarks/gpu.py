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
from forerun.counts import flops_per_token
from forerun.job.resolved import ResolvedJob
from forerun.train.device import find_machine, find_peak
from forerun.train.schedule import learning_rate

DENSE_1_3B = {"layers": 24, "hidden": 2048, "heads": 16, "kv_heads": 16, "ffn_hidden": 5504, "vocab": 50304}
DENSE_1_3B |= {"tied": True, "qk_norm": False}
MOE_3B = {"layers": 14, "hidden": 2048, "heads": 16, "kv_heads": 4, "vocab": 32768}
MOE_3B |= {"moe": {"experts": 32, "top_k": 4, "expert_hidden": 1024}}
_TRAIN = {"steps": 1000, "seq_len": 2048, "precision": "bf16"}
_TIME_LIMIT_SECONDS = 470
_TIMED_STEPS = 2


def tokens_per_s(kind: type, job: ResolvedJob, *arguments: Any) -> float:
    contender = Remote(kind, job, partial(random_rows, job), *arguments)
    try:
        contender.train(1)
        seconds = statistics.median(contender.train(1) for _ in range(_TIMED_STEPS))
        rate = job.train.global_batch * job.train.seq_len / seconds
        print(f"{kind.__name__}: {rate:,.0f} tokens/s, {contender.peak_bytes()[0] / 2**30:.1f} GiB", flush=True)
        return rate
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
    """With the defaults: Muon, document masks and the balance loss."""
    job, machine = job_of(model, train | {"global_batch": 256, "micro_batch": 8}), find_machine()
    peak = find_peak(machine.kind, machine.name, job.train.precision)
    mfu = tokens_per_s(Forerun, job) * flops_per_token(job.shape, job.train.seq_len) / peak.flops_per_s
    return [Result("3B MoE: MFU in percent, causal", 100 * mfu, 40, detail=f"of {peak.description}")]


BENCHMARKS = {"dense": partial(dense, DENSE_1_3B, _TRAIN), "moe": partial(moe, MOE_3B, _TRAIN)}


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
