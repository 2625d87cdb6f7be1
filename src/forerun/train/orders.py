"""All that a rank needs to know to train. It is settled before any rank starts, and reaches them as JSON."""

import time
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from forerun.job.resolved import ResolvedJob


class Limit(BaseModel):
    key: str  # "max_hours" or "max_cost"
    reached_at: float  # seconds since the epoch, by rank 0's clock


class Orders(BaseModel):
    job: ResolvedJob
    run: Path
    prepared: Path
    device_kind: Literal["cpu", "cuda"]
    ranks_on_host: int
    resume_step: int
    attempt: int
    limit: Limit | None
    given_at: float = Field(default_factory=time.time)  # the ranks' start-up is timed from here
