"""The job's `[cluster]` section: the hardware that a plan is for, and what it costs."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveFloat

from forerun.job.section import Bytes, Count, Section


class ClusterSpec(Section):
    accelerator: str | None = None
    gpus: Annotated[Count, Field(le=2**24)] | None = None
    gpus_per_node: Count | None = None
    internode_gbps_per_gpu: PositiveFloat | None = None
    host_memory: Bytes | None = None  # of one node
    price_per_gpu_hour: NonNegativeFloat | None = None
    pue: Annotated[float, Field(ge=1)] | None = None
    grid_gco2_per_kwh: NonNegativeFloat | None = None
