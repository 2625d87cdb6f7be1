"""Clip, update the weights, and move the routers' bias.

Whether a step was finite is decided and acted on by the device, so the host never waits for it.
"""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from forerun.counts import MUON_ROLES, Weight, list_weights
from forerun.job.resolved import ResolvedTrain
from forerun.model.decoder import Decoder
from forerun.train.muon import muon_update
from forerun.train.schedule import learning_rate
from forerun.train.stepper import Outcome

ADAM_BETA2 = 0.95
ADAM_EPS = 1e-8
_DECAYED_ROLES = ("matrix", "experts", "head", "router")


class Group(NamedTuple):
    muon: bool
    lr_factor: float
    weight_decay: float


class Update(NamedTuple):
    lr: float
    grad_norm: Tensor
    finite: Tensor


class Updater:
    def __init__(self, model: Decoder, settings: ResolvedTrain) -> None:
        self._model, self._settings = model, settings
        self._weights = dict(model.named_parameters())
        self._groups: dict[Group, list[str]] = defaultdict(list)
        self.state: dict[str, Tensor] = {}
        for weight in list_weights(model.shape):
            group, value = self._group_of(weight), self._weights[weight.name]
            self._groups[group].append(weight.name)
            for moment in ("momentum",) if group.muon else ("exp_avg", "exp_avg_sq"):
                self.state[f"{weight.name}.{moment}"] = torch.zeros_like(value)
            if not group.muon:
                self.state[f"{weight.name}.step"] = value.new_zeros(())

    def _group_of(self, weight: Weight) -> Group:
        return Group(
            muon=self._settings.optimizer == "muon" and weight.role in MUON_ROLES,
            lr_factor=self._settings.embedding_lr_factor if weight.role == "embedding" else 1.0,
            weight_decay=self._settings.weight_decay if weight.role in _DECAYED_ROLES else 0.0,
        )

    @torch.no_grad()
    def update(self, step: int, outcome: Outcome) -> Update:
        lr, clip_norm = learning_rate(self._settings, step), self._settings.clip_norm
        grads = {name: weight.grad for name, weight in self._weights.items() if weight.grad is not None}
        grad_norm = torch.nn.utils.get_total_norm(grads.values(), foreach=True)
        finite = grad_norm.isfinite() & outcome.loss.isfinite()
        # Clipping is a divisor that the updates apply as they read the gradients, which saves a pass over them.
        divisor = (grad_norm / clip_norm).clamp(min=1) if clip_norm else torch.ones_like(grad_norm)
        for group, names in self._groups.items():
            weights: list[Tensor] = [self._weights[name] for name in names]
            if group.muon:
                momenta, dtype = self._states(names, "momentum"), self._model.compute_dtype
                muon_update(weights, momenta, lr, self._settings.momentum, group.weight_decay, divisor, finite, dtype)
                continue
            adamw(
                weights,
                [grads[name] for name in names],
                self._states(names, "exp_avg"),
                self._states(names, "exp_avg_sq"),
                [],
                self._states(names, "step"),
                fused=True,
                grad_scale=divisor,
                found_inf=(~finite).float(),
                amsgrad=False,
                beta1=self._settings.momentum,
                beta2=ADAM_BETA2,
                lr=lr * group.lr_factor,
                weight_decay=group.weight_decay,
                eps=ADAM_EPS,
                maximize=False,
            )
        self._move_router_bias(outcome.counts_le, finite)
        self._model.zero_grad()
        return Update(lr, grad_norm, finite)

    def _states(self, names: list[str], kind: str) -> list[Tensor]:
        return [self.state[f"{name}.{kind}"] for name in names]

    def _move_router_bias(self, counts_le: Tensor, finite: Tensor) -> None:
        """DeepSeek-V3's balancing (arXiv 2408.15664), once a step, from the whole step's counts."""
        moe = self._model.shape.moe
        if moe and moe.balance == "bias":
            shortfall_le = counts_le.sum(1, keepdim=True) - counts_le * moe.experts
            for bias, shortfall in zip(self._model.buffers(), shortfall_le, strict=True):
                bias.add_(shortfall.sign() * finite, alpha=self._settings.router_bias_rate)
