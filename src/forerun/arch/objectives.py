"""Objective specs: which one a job trains with, and what it costs beside plain next-token prediction.

The trainer and the planner both read these. Each name has a module in `train/objectives` with its `OBJECTIVE`.
"""

from collections.abc import Callable
from typing import NamedTuple

from forerun.arch.ranking_metric import EVAL_SCORE, VAL_LOSS, RankingMetric
from forerun.core.errors import InputError
from forerun.job.resolved import ResolvedJob
from forerun.job.schema import Job, TrainSpec

# Per-token log-probabilities compute the logits again in the backward pass: four products in place of three.
LOG_PROBS_HEAD_COST = 4 / 3
# The tokens that get logits on a GPU are rounded up to one of this many sizes, each with its own CUDA graph.
TARGET_BOUNDS = 8


class ObjectiveSpec(NamedTuple):
    name: str
    applies: Callable[[TrainSpec], bool]
    head_cost: float = 1.0  # the output layer's time, over that of the fused cross-entropy
    frozen_model: Callable[[TrainSpec], str | None] = lambda _: None  # which the last stage holds and runs forward
    scores_reference: bool = False  # in a forward pass over the dataset, before training
    is_capturable: bool = False  # in a CUDA graph: `prepare` and `loss` only launch kernels, the same ones in each step
    shares_prefixes: bool = False  # its `on_host` ends with `with_shared_prefixes`
    ranked_by: RankingMetric = VAL_LOSS


# Used when no other applies.
NEXT_TOKEN = ObjectiveSpec("next_token", lambda _: False, is_capturable=True, shares_prefixes=True)
OBJECTIVES = (
    ObjectiveSpec(
        "distillation",
        lambda train: bool(train.teacher and train.teacher_weight),
        frozen_model=lambda train: train.teacher,
    ),
    ObjectiveSpec(
        "dpo",
        lambda train: train.dpo_beta is not None,
        LOG_PROBS_HEAD_COST,
        scores_reference=True,
        is_capturable=True,
        shares_prefixes=True,
    ),
)


def objective_of(train: TrainSpec) -> ObjectiveSpec:
    selected = [spec for spec in OBJECTIVES if spec.applies(train)]
    if len(selected) > 1:
        names = " and ".join(spec.name for spec in selected)
        raise InputError(f"The job selects the objectives {names}, but a run has only one. Remove the keys of one.")
    return selected[0] if selected else NEXT_TOKEN


def ranking_metric_of(job: Job | ResolvedJob) -> RankingMetric:
    return EVAL_SCORE if job.eval else objective_of(job.train).ranked_by
