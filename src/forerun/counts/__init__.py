"""Parameters, FLOPs and bytes of a model, from its shape alone. Every figure elsewhere starts from these."""

from forerun.counts.flops import FLOP_FORMULA, flops_per_token, training_flops
from forerun.counts.memory import state_bytes
from forerun.counts.weights import MUON_ROLES, Weight, list_weights, params_active, params_total

__all__ = [
    "FLOP_FORMULA",
    "MUON_ROLES",
    "Weight",
    "flops_per_token",
    "list_weights",
    "params_active",
    "params_total",
    "state_bytes",
    "training_flops",
]
