"""The size, length and compute of a job."""

from typing import NamedTuple

from forerun.arch import flops_per_token, params_total
from forerun.job.resolved import ResolvedJob


class Size(NamedTuple):
    hidden: int
    params: int
    flops_per_token: float


def size_of(job: ResolvedJob) -> Size:
    return Size(job.shape.hidden, params_total(job.shape), flops_per_token(job.shape, job.train.seq_len))


def tokens_of(job: ResolvedJob) -> int:
    return job.train.steps * job.train.global_batch * job.train.seq_len


def flops_of(job: ResolvedJob) -> float:
    return size_of(job).flops_per_token * tokens_of(job)
