"""The [train] keys with which a stage's learning rate goes on from that of the stage before."""

import math

from forerun.job.load import Table
from forerun.job.lr_schedule import SCHEDULE_KEYS, continue_from, learning_rate
from forerun.job.resolved import ResolvedTrain
from forerun.job.stages import Stage

_WARMUP_SHARE = 0.05  # of a stage that raises the rate


def continued_schedule(
    stage: Stage, previous: ResolvedTrain, step_tokens: int, steps: int, steps_after: int, keeps_state: bool
) -> Table:
    """`previous.steps` are those that were taken. `keeps_state` says whether the optimizer's state carries over."""
    last_lr = learning_rate(previous, previous.steps)
    own_keys = stage.own_keys("train").keys() & SCHEDULE_KEYS
    if keeps_state and previous.steps_after and not own_keys:
        return _same_schedule(previous, last_lr, step_tokens, steps, steps_after)
    given = stage.job.train
    peak_lr = given.lr if given.lr and "lr" in own_keys else previous.lr
    keys: Table = {"lr": peak_lr, "steps_after": steps_after or None}
    has_ended = not previous.steps_after
    is_warming_up = (previous.steps_before or 0) + previous.steps < previous.warmup_steps
    if keeps_state and not (has_ended or is_warming_up or own_keys & {"lr", "warmup_steps"}):
        return keys | {"warmup_steps": 0} | continue_from(previous, 0, last_lr)
    start_lr = min(last_lr, peak_lr) if keeps_state else 0.0
    warmup_steps = math.ceil(_WARMUP_SHARE * steps) if start_lr < peak_lr else 0
    return keys | {"warmup_steps": warmup_steps, "warmup_start_lr": start_lr or None}


def _same_schedule(previous: ResolvedTrain, last_lr: float, step_tokens: int, steps: int, steps_after: int) -> Table:
    """A schedule advances by tokens, so its earlier steps are counted again in steps of this stage's size."""
    scale = previous.global_batch * previous.seq_len / step_tokens
    warmup_steps = round(previous.warmup_steps * scale)
    steps_before = round(((previous.steps_before or 0) + previous.steps) * scale)
    keys: Table = previous.model_dump(include={*SCHEDULE_KEYS, "warmup_start_lr"}) | {
        "warmup_steps": warmup_steps,
        "steps_before": steps_before,
        "steps_after": steps_after or None,
    }
    uninherited = {"steps": steps, "inherited_step": None, "inherited_lr_ratio": None}
    scheduled_lr = learning_rate(previous.model_copy(update=keys | uninherited), 0)
    if steps_before < warmup_steps or math.isclose(scheduled_lr, last_lr):
        return keys
    # The later stages have another length than when the earlier one started.
    return keys | continue_from(previous, 0, last_lr)
