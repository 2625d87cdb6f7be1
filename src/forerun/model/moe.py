"""A dropless mixture of experts.

Load statistics are returned, never stored on the module, so recomputing a layer cannot count them twice.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from forerun.arch.feed_forward import ExpertsSpec
from forerun.job.shape import MoeShape
from forerun.model.kernels.experts import combine, dispatch, run_experts, sort_by_expert
from forerun.model.kernels.matmul import linear_in_fp32
from forerun.model.layers import FeedForward


class ExpertLoad(NamedTuple):
    """For each sequence and expert: how often it was chosen, and the sum of its share of the router's scores."""

    counts_be: Tensor
    shares_be: Tensor


def balance_loss(load: ExpertLoad) -> Tensor:
    """Switch Transformer's loss (arXiv 2101.03961), summed over sequences by token count: 1 per token if balanced."""
    fractions_be = load.counts_be / load.counts_be.sum(-1, keepdim=True).clamp(min=1)
    return fractions_be.shape[-1] * (fractions_be * load.shares_be).sum()


class Router(nn.Module):
    e_score_correction_bias: Tensor | None

    def __init__(self, hidden: int, moe: MoeShape) -> None:
        super().__init__()
        self.top_k, self.normalize_top_k = moe.top_k, moe.normalize_top_k
        self.weight = nn.Parameter(torch.empty(moe.experts, hidden))
        self.register_buffer("e_score_correction_bias", torch.empty(moe.experts) if moe.router == "sigmoid" else None)

    def forward(self, x_btd: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The chosen experts, their weights, and every expert's share of the scores. Always in FP32."""
        logits = linear_in_fp32(x_btd, self.weight)
        if self.e_score_correction_bias is None:
            scores = shares = ranking = logits.softmax(-1)
        else:
            scores = logits.sigmoid()
            shares = scores / (scores.sum(-1, keepdim=True) + 1e-20)
            ranking = scores + self.e_score_correction_bias
        experts_btk = ranking.detach().topk(self.top_k, sorted=False).indices
        weights_btk = scores.gather(-1, experts_btk)
        if self.normalize_top_k:
            weights_btk = weights_btk / (weights_btk.sum(-1, keepdim=True) + 1e-20)
        return experts_btk, weights_btk, shares


class StackedWeight(nn.Module):
    def __init__(self, *size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(size))


class Experts(nn.Module):
    def __init__(self, experts: int, hidden: int, inner: int) -> None:
        super().__init__()
        self.gate_proj = StackedWeight(experts, inner, hidden)
        self.up_proj = StackedWeight(experts, inner, hidden)
        self.down_proj = StackedWeight(experts, hidden, inner)

    def forward(self, x_rd: Tensor, weights_r: Tensor, counts_e: Tensor) -> Tensor:
        return run_experts(x_rd, weights_r, counts_e, self.gate_proj.weight, self.up_proj.weight, self.down_proj.weight)


class MixtureOfExperts(nn.Module):
    def __init__(self, spec: ExpertsSpec) -> None:
        super().__init__()
        self.gate = Router(spec.hidden, spec.moe)
        self.experts = Experts(spec.moe.experts, spec.hidden, spec.expert.inner)
        self.shared_experts = FeedForward(spec.shared) if spec.shared else None

    def forward(self, x_btd: Tensor, counted_bt: Tensor) -> tuple[Tensor, ExpertLoad]:
        experts_btk, weights_btk, shares_bte = self.gate(x_btd)
        chosen_bte = torch.zeros_like(shares_bte, dtype=torch.int32).scatter_(-1, experts_btk, 1)
        routes = sort_by_expert(experts_btk.flatten(0, 1))
        weights_r = weights_btk.flatten().gather(0, routes.choices_r)
        y_rd = self.experts(dispatch(x_btd.flatten(0, 1), routes), weights_r, chosen_bte.sum((0, 1)))
        y_btd = combine(y_rd, routes).view_as(x_btd)
        if self.shared_experts is not None:
            y_btd = y_btd + self.shared_experts(x_btd)
        counted_bt1 = counted_bt[..., None]
        return y_btd, ExpertLoad((chosen_bte * counted_bt1).sum(1), (shares_bte * counted_bt1).sum(1))
