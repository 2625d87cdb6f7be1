"""A job with every choice made: what the trainer runs, and what RUN/job.toml holds."""

from typing import Literal

import tomli_w

from forerun.job.data_spec import DataSpec
from forerun.job.layout import Layout
from forerun.job.load import Table
from forerun.job.schema import ClusterSpec, TrainSpec
from forerun.job.section import Section
from forerun.job.shape import Shape

Precision = Literal["fp32", "bf16"]


class ResolvedTrain(TrainSpec):
    steps: int
    seq_len: int
    global_batch: int
    micro_batch: int
    lr: float
    embedding_lr_factor: float
    momentum: float
    warmup_steps: int
    balance_loss_weight: float
    precision: Precision
    validate_every: int
    validation_bytes: int


class ResolvedJob(Section):
    shape: Shape
    weights: str | None = None
    data: DataSpec = DataSpec()
    train: ResolvedTrain
    layout: Layout = Layout()
    cluster: ClusterSpec = ClusterSpec()

    def table(self) -> Table:
        """In the form of a job file."""
        public = self.model_copy(update={"data": self.data.without_secrets()})
        table = public.model_dump(mode="json", exclude_none=True)
        model = ({"weights": table.pop("weights")} if self.weights else {}) | table.pop("shape")
        return {"model": model} | {name: section for name, section in table.items() if section}

    def toml(self) -> str:
        return tomli_w.dumps(self.table())
