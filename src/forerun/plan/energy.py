"""Power, energy, carbon and cost of a run: hours times a rated power or price. No figure here is a meter's."""

from typing import NamedTuple

from forerun.job.cluster_spec import ClusterSpec
from forerun.job.hardware import Accelerator

# GPT-3's V100s of 300 W drew 330 W each with host and network (Patterson and others, 2021).
_MEAN_OVER_TDP = 1.1
# Assumptions.
_PEAK_OVER_MEAN = 1.35
_PUE = {"air": 1.4, "liquid": 1.15}
_GRID_GCO2_PER_KWH = 400.0


class Bill(NamedTuple):
    gpu_hours: float
    peak_mw: float
    energy_mwh: float
    cooling_mwh: float
    pue: float
    carbon_t: float
    cost: float | None
    assumptions: list[str]


def bill(cluster: ClusterSpec, accelerator: Accelerator, gpus: int, seconds: float) -> Bill:
    assumptions: list[str] = []

    def value(key: str, default: float, why: str = "") -> float:
        if (given := getattr(cluster, key)) is None:
            assumptions.append(f"cluster.{key} = {default:.4g}{why}")
        return default if given is None else float(given)

    is_cpu, cooling = accelerator.family == "cpu", cluster.cooling or accelerator.cooling
    rated = f"{'an assumed' if 'tdp_w' in accelerator.assumed else 'the rated'} {accelerator.tdp_w:g} W"
    watts = value("watts_per_gpu", _MEAN_OVER_TDP * accelerator.tdp_w, f" ({_MEAN_OVER_TDP} x {rated})")
    pue = value("pue", 1.0) if is_cpu and not cluster.cooling else value("pue", _PUE[cooling], f" ({cooling} cooling)")
    intensity, price = value("grid_gco2_per_kwh", _GRID_GCO2_PER_KWH), cluster.price_per_gpu_hour
    if accelerator.price_per_gpu_hour is not None:
        price = value("price_per_gpu_hour", accelerator.price_per_gpu_hour)
    gpu_hours = gpus * seconds / 3600
    energy_mwh = gpu_hours * watts * pue / 1e6
    cost = None
    if price is not None or cluster.price_per_kwh is not None:
        cost = gpu_hours * (price or 0) + 1e3 * energy_mwh * (cluster.price_per_kwh or 0)
    peak_mw = gpus * watts * _PEAK_OVER_MEAN * pue / 1e6
    return Bill(
        gpu_hours, peak_mw, energy_mwh, energy_mwh * (1 - 1 / pue), pue, energy_mwh * intensity / 1e3, cost, assumptions
    )
