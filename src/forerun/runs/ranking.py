"""Rank runs by their latest validation, and tell which differences are within the noise between seeds."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forerun.job.load import dotted
from forerun.job.schema import LENGTH_KEYS, Job
from forerun.job.traits import NO_EFFECT_ON_RESULT, keys_by_section
from forerun.runs.folder import RunFolder
from forerun.runs.metrics import StepRecord, read_steps

SEED = "train.seed"
# Two runs differ by more than this many standard deviations of one in 5% of cases.
_SIGNIFICANT = 1.96 * math.sqrt(2)


def typical_seed_noise(tokens: float) -> float:
    """The standard deviation of the log loss between seeds. It is measured near 1M tokens, and assumed beyond."""
    return float(0.004 * (1e6 / max(tokens, 1e4)) ** 0.25)


def seed_noise(scores_by_setting: Sequence[Sequence[float]], tokens: float) -> float:
    """Pool the repeats. Two seeds say little, so the typical noise counts as one more."""
    squares, degrees = typical_seed_noise(tokens) ** 2, 1
    for logs in ([math.log(score) for score in scores] for scores in scores_by_setting):
        squares += sum((one - sum(logs) / len(logs)) ** 2 for one in logs)
        degrees += len(logs) - 1
    return math.sqrt(squares / degrees)


def result_settings(job: Job) -> dict[str, Any]:
    """The keys that affect a run's result, apart from [data], which is known by its fingerprint."""
    ignored = keys_by_section(Job, NO_EFFECT_ON_RESULT)
    ignored["train"] -= set(LENGTH_KEYS)
    return dict(dotted(job.model_dump(mode="json", exclude_none=True, exclude={**ignored, "data": True})))


@dataclass(frozen=True)
class _Scored:
    run: RunFolder
    settings: dict[str, Any]  # those that affect the result, with the fingerprints of its inputs
    validated: StepRecord | None
    tokens: int
    is_finished: bool

    @classmethod
    def of(cls, run: RunFolder, last_step: int | None = None) -> "_Scored":
        """Steps after `last_step` do not count."""
        job = run.job()
        identity = run.identity()
        validated = None
        tokens = step = 0
        for record in read_steps(run.metrics_file):
            if record.val_loss is not None:
                validated = record
            tokens += record.tokens
            step = record.step
            if step == last_step:
                break
        settings = result_settings(job) | {
            "dataset": identity.data_fingerprint,
            "tokenizer": identity.tokenizer_fingerprint,
        }
        summary = run.summary()
        is_finished = summary["stopped_by"] == "steps" if summary else step == job.train.steps
        is_finished = is_finished or step == last_step
        return cls(run, settings, validated, tokens, is_finished)

    def score(self, metric: str | None) -> float | None:
        """Lower is better."""
        value = self.validated.scalars().get(metric or "") if self.validated else None
        return value and (1 / value if metric == "val_reward_accuracy" else value)


def _comparable_metric(runs: list[_Scored]) -> str | None:
    def differs(key: str) -> bool:
        return len({run.settings.get(key) for run in runs}) > 1

    if len({run.run.validation_fingerprint() for run in runs}) > 1:
        return None
    if any(is_dpo := [bool(run.settings.get("train.dpo_beta")) for run in runs]):
        return None if not all(is_dpo) else "val_reward_accuracy" if differs("train.dpo_beta") else "val_loss"
    return "val_bits_per_byte" if differs("tokenizer") else "val_loss"


def rank_runs(
    folders: Sequence[RunFolder], repeats: Sequence[RunFolder] = (), last_steps: Mapping[Path, int] | None = None
) -> dict[str, Any]:
    """`repeats` are other seeds of some of the runs, which only measure the noise.

    A run in `last_steps` is ranked as it was at that step, even if it was trained further.
    """
    last_steps = last_steps or {}
    runs = [_Scored.of(run, last_steps.get(run.path)) for run in folders]
    repeated = [_Scored.of(run, last_steps.get(run.path)) for run in repeats]
    metric = _comparable_metric(runs)
    runs.sort(key=lambda run: run.score(metric) or math.inf)
    by_setting: dict[str, dict[int, float]] = defaultdict(dict)
    for run in runs + repeated:
        if run.is_finished and (score := run.score(metric)):
            by_setting[json.dumps(run.settings | {SEED: None}, sort_keys=True)][run.settings[SEED]] = score
    scores = [list(by_seed.values()) for by_seed in by_setting.values() if len(by_seed) > 1]
    noise, best = seed_noise(scores, runs[0].tokens), runs[0].score(metric)
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    differing = [key for key in keys if any(run.settings.get(key) != runs[0].settings.get(key) for run in runs)]
    rows = []
    for run in runs:
        gap = score / best - 1 if best and (score := run.score(metric)) else None
        values = run.validated.scalars() if run.validated else {}
        rows.append(
            {
                "run": str(run.run.path),
                "settings": {key: run.settings.get(key) for key in differing},
                **{name: values.get(name) for name in ("val_loss", metric or "val_loss")},
                "tokens": run.tokens,
                "status": "finished" if run.is_finished else "unfinished",
                "gap": gap,
                "within_noise": gap is not None and run.is_finished and gap < _SIGNIFICANT * noise,
            }
        )
    return {
        "runs": rows,
        "ranked_by": metric,
        "val_pairs": runs[0].run.count_validation_pairs(),
        "seed_noise": noise,
        "seed_noise_runs": sum(map(len, scores)),
        "noise_margin": _SIGNIFICANT * noise,
    }
