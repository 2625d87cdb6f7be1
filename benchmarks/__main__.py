"""Run the training benchmarks that need no GPU: `python -m benchmarks [NAME...]`, with nothing else running."""

import argparse
import os
from pathlib import Path

from benchmarks import sharding, throughput, time_to_loss
from benchmarks.targets import report

if __name__ == "__main__":
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_TELEMETRY": "1"}
    parser = argparse.ArgumentParser(description=__doc__)
    suites = {
        "dense": throughput.dense,
        "moe": throughput.moe,
        "time-to-loss": lambda: time_to_loss.time_to_loss(arguments.text),
        "scaling": sharding.scaling,
        "state-memory": sharding.state_memory,
        "checkpoint": sharding.checkpoint_stall,
    }
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(suites)}; default: all")
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[2] / "shared/text/sotu.jsonl.xz")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(suites):
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    names = arguments.names or list(suites)
    if "time-to-loss" in names and not arguments.text.exists():
        print(f"time-to-loss is left out: {arguments.text} is absent. Give other text with --text.")
        names.remove("time-to-loss")
    raise SystemExit(report([result for name in names for result in suites[name]()]))
