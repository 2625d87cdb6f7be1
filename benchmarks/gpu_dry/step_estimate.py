"""The roofline estimate of a whole step, from a trace of at most three of its micro-batches."""

import time
from collections import Counter

from benchmarks.gpu_dry.checks import Estimate
from benchmarks.gpu_dry.null_cuda import NullCuda
from benchmarks.gpu_dry.roofline import Roofline
from forerun.arch import flops_per_token
from forerun.job.resolved import ResolvedJob
from forerun.train.batches import Batch
from forerun.train.train_state import TrainState

LEARNING_RATE = 1e-3
HOST_TIME = ("host", "")  # its key in an estimate's seconds. It runs beside the kernels, and does not add to them
_HOST_REPEATS = 3
# Under LoRA, the first layer's inputs need no gradient.
_MIN_SHARE_OF_MODEL_FLOPS = 0.9


def estimate_step(
    job: ResolvedJob, train_state: TrainState, batch: Batch, masked_keys: float, null: NullCuda, peak_flops_per_s: float
) -> Estimate:
    """Each full micro-batch after the second is taken to cost what the second did."""

    def priced(rows: int) -> tuple[Roofline, int]:
        shortened = batch.map(lambda field: field[:rows])
        # A shorter last micro-batch is compiled now, and not while it is priced.
        train_state.updater.update(LEARNING_RATE, shortened, train_state.stepper.forward_backward(shortened))
        roofline = Roofline(job.train.seq_len, masked_keys, null.launches)
        launches_before = null.launches()
        with roofline.tracing(updating=False):
            sums = train_state.stepper.forward_backward(shortened)
        with roofline.tracing(updating=True):
            train_state.updater.update(LEARNING_RATE, shortened, sums)
        _check_matmul_flops(job, roofline, shortened)
        return roofline, null.launches() - launches_before

    rows = len(batch.fields["inputs"])
    micro_batch = job.train.micro_batch
    # A pipeline's schedule has a fixed length.
    skipped = 0 if job.layout.pp > 1 else max(0, rows // micro_batch - 2)
    traced_rows = rows - skipped * micro_batch
    roofline, launches = priced(traced_rows)
    seconds = Counter(roofline.seconds)
    if skipped:
        shorter, fewer_launches = priced(traced_rows - micro_batch)
        seconds.update({key: skipped * (value - shorter.seconds[key]) for key, value in roofline.seconds.items()})
        launches += skipped * (launches - fewer_launches)
    tokens_per_s = job.train.global_batch * job.train.seq_len / seconds.total()
    model_flops_per_s = tokens_per_s * flops_per_token(job.shape, job.train.seq_len)
    if job.layout.offload == "none":  # the host would also do its share of the update
        timed_rows = rows if job.layout.pp > 1 else min(rows, 2 * micro_batch)
        seconds[HOST_TIME] = _host_seconds(train_state, batch.map(lambda field: field[:timed_rows]), rows / timed_rows)
    return Estimate(tokens_per_s, 100 * model_flops_per_s / (job.layout.ranks * peak_flops_per_s), seconds, launches)


def _host_seconds(train_state: TrainState, batch: Batch, batches_per_step: float) -> float:
    """No kernel runs on the null library, so all CPU time goes to launching them. The fastest try counts."""
    tries = []
    for _ in range(_HOST_REPEATS):
        start = time.process_time()
        sums = train_state.stepper.forward_backward(batch)
        middle = time.process_time()
        train_state.updater.update(LEARNING_RATE, batch, sums)
        tries.append(batches_per_step * (middle - start) + time.process_time() - middle)
    return min(tries)


def _check_matmul_flops(job: ResolvedJob, roofline: Roofline, batch: Batch) -> None:
    holds_whole_model = job.layout.ranks == job.layout.dp
    # A sequence of one token has next to no attention.
    token_flops = flops_per_token(job.shape, 1)
    if batch.max_targets is not None:
        skipped_share = 1 - batch.max_targets / (job.train.micro_batch * job.train.seq_len)
        token_flops -= skipped_share * 6 * job.shape.vocab * job.shape.hidden
    model_flops = token_flops * batch.fields["inputs"].numel()
    if holds_whole_model and roofline.model_matmul_flops < _MIN_SHARE_OF_MODEL_FLOPS * model_flops:
        share = roofline.model_matmul_flops / model_flops
        raise RuntimeError(f"The roofline saw {share:.0%} of the model's matrix products, so its estimate is too good.")
