"""Run the training benchmarks that need no GPU: `python -m benchmarks [NAME...]`, with nothing else running."""

import argparse
import os
from functools import partial
from pathlib import Path

from benchmarks import diloco, rehearsal, sharding, throughput, time_to_loss, tuning
from benchmarks.targets import report

if __name__ == "__main__":
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_DISABLE_TELEMETRY": "1"}
    parser = argparse.ArgumentParser(description=__doc__)
    on_text = {
        "time-to-loss": time_to_loss.time_to_loss,
        "diloco-quality": diloco.quality,
        "diloco-traffic": diloco.traffic,
        "diloco-streaming": diloco.streaming,
        "rehearsal": rehearsal.accuracy,
        "prune": tuning.prune_and_distil,
    }
    suites = {
        "dense": throughput.dense,
        "moe": throughput.moe,
        "scaling": sharding.scaling,
        "state-memory": sharding.state_memory,
        "checkpoint": sharding.checkpoint_stall,
        "diloco-endurance": diloco.endurance,
        "arithmetic": tuning.arithmetic,
    }
    known = [*suites, *on_text]
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(known)}; default: all")
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[2] / "shared/text/sotu.jsonl.xz")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    if arguments.text.exists():
        suites |= {name: partial(suite, arguments.text) for name, suite in on_text.items()}
    names = arguments.names or known
    if left_out := [name for name in names if name not in suites]:
        print(f"Left out, since {arguments.text} is absent: {', '.join(left_out)}. Give other text with --text.")
    raise SystemExit(report([result for name in names if name in suites for result in suites[name]()]))
