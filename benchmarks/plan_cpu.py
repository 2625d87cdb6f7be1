"""Plan six small runs on this CPU, each calibrated on a short run of the same job, and then train them."""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.targets import Result
from forerun import workflow

_KEYS = ("model.layers", "model.hidden", "train.seq_len", "train.global_batch", "train.steps")
SHAPES = {
    "narrow": ((2, 64, 64, 8, 120), []),
    "dense": ((4, 128, 128, 8, 24), []),
    "wide": ((2, 384, 64, 8, 24), ["train.optimizer=adamw"]),
    "experts": ((2, 96, 128, 8, 32), ["model.moe.experts=8"]),
    "long": ((2, 64, 1024, 2, 24), []),
    "recomputed": ((6, 96, 128, 8, 20), ["layout.recompute=full"]),
}
_REHEARSED_SHARE = 4


def _train(job: Path, out: Path, overrides: list[str]) -> dict:
    """In a process of its own, whose peak is then the run's."""
    settings = [word for override in overrides for word in ("--set", override)]
    command = [sys.executable, "-m", "forerun", "train", str(job), "--out", str(out), "--json", *settings]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def rehearsed() -> list[Result]:
    errors: dict[str, dict[str, float]] = {"time": {}, "memory": {}, "uncalibrated time": {}, "uncalibrated memory": {}}
    with tempfile.TemporaryDirectory() as name:
        folder, job = Path(name), Path(name, "job.toml")
        source = json.dumps(str(Path(workflow.__file__).parents[1] / "**/*.py"))
        job.write_text(f"[data]\nsources = [{source}]\n[model]\nvocab = 1024\n[train]\nvalidation_bytes = 8192\n")
        workflow.prepare(job, folder / "text")
        for shape, (values, settings) in SHAPES.items():
            overrides = [*map("{}={}".format, _KEYS, values), *settings, f"data.sources={folder / 'text'}"]
            short_steps = values[-1] // _REHEARSED_SHARE
            _train(job, folder / f"{shape}-short", [*overrides, f"train.steps={short_steps}"])
            plans = {
                "": workflow.plan(job, overrides, folder / f"{shape}-short"),
                "uncalibrated ": workflow.plan(job, overrides),
            }
            run = _train(job, folder / shape, overrides)
            for kind, plan in plans.items():
                errors[f"{kind}time"][shape] = 100 * (plan["seconds"] / run["seconds"] - 1)
                errors[f"{kind}memory"][shape] = 100 * (plan["peak_mem_gib"] * 2**30 / run["peak_memory_bytes"] - 1)
            print(shape, {kind: round(own[shape], 1) for kind, own in errors.items()}, flush=True)
    details = {kind: ", ".join(f"{shape} {error:+.1f}" for shape, error in own.items()) for kind, own in errors.items()}
    return [
        Result(f"CPU runs, {name} {kind} error, %", pick(map(abs, errors[kind].values())), target, True, details[kind])
        for kind, target in (("time", 10), ("memory", 15))
        for name, pick in (("mean", statistics.fmean), ("worst", max))
    ]
