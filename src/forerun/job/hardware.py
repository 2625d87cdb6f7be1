"""The catalogue of accelerators: dense peaks, never sparse ones, each row with its sources."""

import csv
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

# The driver's names. Variants with another peak (H100 NVL, H200 NVL, laptop parts, MIG slices) match nothing.
_DRIVER_NAMES = {
    "A100-40GB": r"A100-(SXM4|PCIE)-40GB",
    "A100-80GB": r"A100-SXM4-80GB|A100 80GB PCIe",
    "H100-SXM": r"H100 80GB HBM3",
    "H100-PCIe": r"H100 PCIe",
    "H200": r"H200",
    "GH200": r"GH200 (480GB|120GB|96GB HBM3)",
    "GH200-HBM3e": r"GH200 144GB? HBM3e",
    "B200": r"B200",
    "GB200": r"GB200",
    "GB300": r"GB300",
    "MI300X": r"Instinct MI300X",
    "RTX-4090": r"GeForce RTX 4090",
}


@dataclass(frozen=True)
class Accelerator:
    name: str
    peak_flops_per_s: dict[str, float]  # by precision


@cache
def accelerators() -> dict[str, Accelerator]:
    with Path(__file__).with_name("accelerators.csv").open(encoding="utf-8", newline="") as file:
        return {
            row["name"]: Accelerator(
                row["name"],
                {kind: float(peak) * 1e12 for kind in ("fp32", "bf16", "fp8") if (peak := row[f"{kind}_tflops"])},
            )
            for row in csv.DictReader(file)
        }


def accelerator_of_device(driver_name: str) -> Accelerator | None:
    for name, pattern in _DRIVER_NAMES.items():
        if re.fullmatch(rf"(NVIDIA |AMD )?({pattern})", driver_name):
            return accelerators()[name]
    return None
