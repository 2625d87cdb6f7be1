"""Parameters, FLOPs and bytes of a model, from its shape alone. Every figure elsewhere starts from these."""

from forerun.arch.flops import FLOP_FORMULA, flops_per_token, training_flops
from forerun.arch.memory import state_bytes
from forerun.arch.parameter_spec import ParameterSpec
from forerun.arch.parameters import parameter_specs, params_active, params_total, params_trainable

__all__ = [
    "FLOP_FORMULA",
    "ParameterSpec",
    "flops_per_token",
    "parameter_specs",
    "params_active",
    "params_total",
    "params_trainable",
    "state_bytes",
    "training_flops",
]
