"""The packet engine against htsim, the closed form against the flow engine, and the fits against nccl-tests."""

import csv
import itertools
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.fabric_mrc import simulated
from benchmarks.targets import Result
from forerun.fabric.collectives import algorithms
from forerun.fabric.design import resolve
from forerun.fabric.nccl import LARGE_BYTES, fit_nccl_test, read_nccl_tests
from forerun.job.fabric_spec import FabricSpec

ROUTINGS = {"ecmp": "ecmp", "oblivious": "spray", "bitmap": "adaptive", "reps": "adaptive"}
TOLERANCES = {"healthy and sprayed": 10, "ECMP": 15, "slow links": 25}


def htsim_fabric(row: dict[str, str]) -> dict:
    hosts, down, up, slow = (int(row[key]) for key in ("hosts", "hosts_per_leaf", "uplinks_per_leaf", "degraded_arg"))
    keys = ("hosts", "tiers", "link_gbps", "link_latency_ns", "switch_latency_ns", "mtu_bytes", "queue_bytes")
    fabric = {key: int(row[key]) for key in keys} | {"hosts_per_switch": down, "oversubscription": down / up}
    fabric |= {"routing": ROUTINGS[row["routing"]], "radix": 32}
    fabric["spines"] = int(row["pods"]) * int(row["aggs_per_pod"])
    fault = {"what": "spine", "ids": list(range(slow))}
    if row["tiers"] == "3":
        per_pod = int(row["leaves_per_pod"])
        fabric |= {"leaves_per_pod": per_pod, "core_oversubscription": per_pod / int(row["uplinks_per_agg"])}
        fault = {"what": "link", "ids": [hosts // down * up + link for link in range(slow)], "direction": "down"}
    return fabric | {"faults": [fault | {"gbps": float(row["degraded_gbps"])}] if slow else []}


def htsim_traffic(row: dict[str, str], folder: Path) -> dict:
    traffic = {"engine": "packet", "message_bytes": int(row["message_bytes"])}
    if row["pattern"].startswith("ring_allreduce"):
        return traffic | {"pattern": "all_reduce", "placement": row["pattern"].rpartition("_")[2], "reconnect": True}
    return traffic | (
        {"pattern": "all_to_all"} if row["pattern"] == "alltoall" else {"flows": str(folder / row["pairs_file"])}
    )


def htsim_errors(rows: list[dict[str, str]], folder: Path, seeds: int) -> dict[str, float]:
    """Of means over seeds, for rows that differ only in theirs. A collective is judged by when it ends."""
    runs = [
        simulated(htsim_fabric(row), htsim_traffic(row, folder) | {"seed": 1000 * int(row["seed"]) + seed}).summary
        for row in rows
        for seed in range(seeds)
    ]
    figures = ["completion_us"] if "algorithm" in runs[0] else ["fct_mean_us", "completion_us"]
    return {
        key: np.mean([run[key] for run in runs]) / np.mean([float(row[key]) for row in rows]) - 1 for key in figures
    }


def htsim_cases(folder: Path) -> dict[str, list[dict[str, str]]]:
    """Switches that choose paths themselves are not modelled, so those rows are left out."""
    cases = defaultdict(list)
    with (folder / "htsim.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            if row["routing"] in ROUTINGS:
                cases[row["id"].rpartition("-")[0]].append(row)
    return cases


def kind_of(row: dict[str, str]) -> str | None:
    if row["routing"] == "reps" and row["pattern"] == "permutation":
        return None  # another algorithm than MRC's; these cases have a row for the bitmap, which is the nearest
    return "slow links" if row["degraded_arg"] != "0" else "ECMP" if row["routing"] == "ecmp" else "healthy and sprayed"


def _worst(work: str, errors: dict[str, float], percent: float) -> Result:
    sizes = {case: 100 * abs(error) for case, error in errors.items()}
    worst = max(sizes, key=sizes.get)
    within = f"{sum(size <= percent for size in sizes.values())} of {len(sizes)} within"
    detail = f"{within}; mean {np.mean(list(sizes.values())):.1f}%; worst: {worst}, {errors[worst]:+.1%}"
    return Result(f"{work}: worst error, %", sizes[worst], percent, True, detail)


def against_htsim(folder: Path) -> list[Result]:
    errors = defaultdict(dict)
    for case, rows in htsim_cases(folder).items():
        seeds = 10 if rows[0]["routing"] == "ecmp" and int(rows[0]["flows"]) <= 128 else 2
        found = htsim_errors(rows, folder, seeds)
        print(case, *(f"{key} {error:+.1%}" for key, error in found.items()))
        for key, error in found.items():
            if kind := kind_of(rows[0]):
                errors[kind, key][case] = error
    return [_worst(f"htsim, {kind}, {key}", cases, TOLERANCES[kind]) for (kind, key), cases in sorted(errors.items())]


FABRICS = {
    "2 tiers": {"hosts": 512, "radix": 32, "planes": 4},
    "3:1": {"hosts": 384, "radix": 32, "link_gbps": 400, "oversubscription": 3},
    "3 tiers": {"hosts": 256, "radix": 16, "link_gbps": 100, "leaves_per_pod": 8, "core_oversubscription": 4},
    "rail": {"topology": "rail", "hosts": 512, "radix": 32, "link_gbps": 400},
    "dragonfly": {"topology": "dragonfly", "hosts": 256, "radix": 15, "link_gbps": 200},
    "torus": {"shape": [8, 8, 4]},
}
GROUPS = [(128, 1), (64, 1), (8, 1), (32, 2), (16, 8), (4, 32)]


def closed_form_error(fabric: dict, traffic: dict, seeds: int = 1) -> float:
    runs = [simulated(fabric, traffic | {"engine": "flow", "seed": seed}).summary for seed in range(seeds)]
    return runs[0]["closed_form_us"] / np.mean([run["completion_us"] for run in runs]) - 1


def against_flow_engine() -> list[Result]:
    errors = defaultdict(dict)
    patterns, sizes = ("all_reduce", "all_gather", "all_to_all"), (2**14, 2**22, 2**30)
    for name, routing, domain in itertools.product(FABRICS, ("adaptive", "ecmp"), (1, 8)):
        fabric = FABRICS[name] | {"routing": routing, "nvlink_domain": domain}
        if (name, domain) in (("rail", 1), ("torus", 8)):
            continue
        for pattern, (ranks, stride), size in itertools.product(patterns, GROUPS, sizes):
            for algorithm in algorithms(pattern, resolve(FabricSpec(**fabric))):
                traffic = {"pattern": pattern, "algorithm": algorithm, "ranks": ranks, "stride": stride}
                is_slow = (routing, pattern) == ("ecmp", "all_to_all")
                if is_slow and (ranks > 32 or size != sizes[1]):
                    continue
                seeds = 1 if routing != "ecmp" else 3 if is_slow else 10
                case = f"{name}, domain {domain}, {algorithm} {pattern}, {ranks} ranks {stride} apart, {size} B"
                group = f"{routing}, {'trees' if algorithm == 'tree' else 'rings and exchanges'}"
                errors[group][case] = closed_form_error(fabric, traffic | {"message_bytes": size}, seeds)
    return [_worst(f"Closed form, {group}", cases, 10) for group, cases in errors.items()]


def nccl_fits(folder: Path) -> list[Result]:
    errors = {}
    for path in sorted(folder.glob("*.txt")):
        (test,) = read_nccl_tests(path)
        fit = fit_nccl_test(test)
        large = [row for row in test.rows if row.size_bytes >= LARGE_BYTES]
        errors[path.stem] = max((fit.seconds(row.size_bytes) / row.seconds - 1 for row in large), key=abs)
    return [_worst("nccl-tests fits, from 1 MiB", errors, 15)]
