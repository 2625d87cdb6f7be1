"""What is known of the machine that a job is about to run on."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel


class Peak(BaseModel):
    """What MFU is a share of."""

    flops_per_s: float
    source: Literal["catalogue", "measured"]
    description: str


@dataclass(frozen=True)
class Machine:
    kind: Literal["cpu", "cuda"]
    name: str
    threads: int
    free_memory_bytes: int
    fast_bf16: bool
