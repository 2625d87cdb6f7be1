"""The sections of a job file. A key left at None is chosen from the dataset and the machine, then recorded."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, field_validator, model_validator

from forerun.job.cluster_spec import ClusterSpec
from forerun.job.data_spec import DataSpec
from forerun.job.diloco_spec import DilocoSpec
from forerun.job.fabric_spec import FabricSpec, TrafficSpec
from forerun.job.lora_spec import LoraSpec
from forerun.job.search_spec import SearchSpec
from forerun.job.section import Count, CountFromZero, Hours, Section, StepsOrTime, Time
from forerun.job.traits import (
    FIXED_ON_RESUME,
    INHERITED_BY_WORKERS,
    MODEL_NAME,
    NO_EFFECT_ON_RESULT,
    SECRET,
    SHARED_BY_WORKERS,
)

LENGTH_KEYS = ("steps", "tokens", "epochs")

Router = Literal["softmax", "sigmoid"]
Balance = Literal["loss", "bias"]
Recompute = Literal["none", "selective", "full"]
Offload = Literal["none", "optimizer", "all"]
Sharding = Literal["none", "zero1", "zero2", "full", "hybrid"]
Schedule = Literal["gpipe", "1f1b", "interleaved"]
Optimizer = Literal["muon", "adamw"]
Beta = Annotated[float, Field(ge=0, lt=1)]
Degree = Annotated[Count, Field(le=2**24)]
# Far above any published model.
Width = Annotated[Count, Field(le=2**20)]
Vocab = Annotated[Count, Field(le=2**22)]
Fraction = Annotated[float, Field(ge=0, le=1)]


class RopeScaling(Section):
    """Llama 3's scaling of the low RoPE frequencies."""

    factor: PositiveFloat
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_context: Count = 8192

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must be above low_freq_factor")
        return self


class MoeSpec(Section):
    experts: Width | None = None
    top_k: Width | None = None
    expert_hidden: Width | None = None
    shared_hidden: Annotated[CountFromZero, Field(le=2**20)] | None = None
    dense_layers: CountFromZero | None = None
    router: Router | None = None
    balance: Balance | None = None
    normalize_top_k: bool | None = None


class ModelSpec(Section):
    like: Annotated[str | None, MODEL_NAME] = None
    weights: Annotated[str | None, MODEL_NAME] = None
    layers: Annotated[Count, Field(le=10_000)] | None = None
    hidden: Width | None = None
    heads: Width | None = None
    kv_heads: Width | None = None
    head_dim: Width | None = None
    ffn_hidden: Width | None = None
    vocab: Vocab | None = None
    context: Count | None = None
    tied: bool | None = None
    qk_norm: bool | None = None
    qkv_bias: bool | None = None
    window: CountFromZero | None = None
    global_every: CountFromZero | None = None
    global_layers: tuple[CountFromZero, ...] | None = None
    rope_theta: PositiveFloat | None = None
    rope_scaling: RopeScaling | None = None
    norm_eps: PositiveFloat | None = None
    moe: MoeSpec | None = None

    @model_validator(mode="after")
    def _one_way_each(self) -> Self:
        if self.like and self.weights:
            raise ValueError("set `like` (a shape, with new weights) or `weights` (continue from these), not both")
        if self.global_every is not None and self.global_layers is not None:
            raise ValueError("set global_every or global_layers, not both")
        return self


class TrainSpec(Section):
    steps: Annotated[Count | None, SHARED_BY_WORKERS, NO_EFFECT_ON_RESULT] = None
    tokens: Annotated[Count | None, SHARED_BY_WORKERS, NO_EFFECT_ON_RESULT] = None
    epochs: Annotated[PositiveFloat, Field(le=1_000_000)] | None = None
    seq_len: Annotated[Count | None, FIXED_ON_RESUME, SHARED_BY_WORKERS] = None
    global_batch: Annotated[Count | None, FIXED_ON_RESUME, INHERITED_BY_WORKERS] = None
    micro_batch: Annotated[Count | None, NO_EFFECT_ON_RESULT] = None
    optimizer: Annotated[Optimizer | None, FIXED_ON_RESUME, SHARED_BY_WORKERS] = None
    lr: Annotated[PositiveFloat | None, SHARED_BY_WORKERS] = None
    lr_schedule: Annotated[Literal["wsd", "cosine", "constant"], SHARED_BY_WORKERS] = "wsd"
    min_lr: Annotated[NonNegativeFloat, SHARED_BY_WORKERS] = 0.0
    embedding_lr_factor: Annotated[NonNegativeFloat | None, SHARED_BY_WORKERS] = None
    momentum: Annotated[Beta | None, SHARED_BY_WORKERS] = None
    beta2: Annotated[Beta | None, SHARED_BY_WORKERS] = None
    newton_schulz_steps: Annotated[Annotated[Count, Field(ge=3, le=5)] | None, SHARED_BY_WORKERS] = None
    weight_decay: Annotated[NonNegativeFloat | None, SHARED_BY_WORKERS] = None
    warmup_steps: Annotated[CountFromZero | None, SHARED_BY_WORKERS] = None
    decay_fraction: Annotated[Fraction, SHARED_BY_WORKERS] = 0.7
    clip_norm: Annotated[NonNegativeFloat, SHARED_BY_WORKERS] = 1.0
    balance_loss_weight: Annotated[NonNegativeFloat | None, SHARED_BY_WORKERS] = None
    router_bias_rate: Annotated[NonNegativeFloat, SHARED_BY_WORKERS] = 1e-3
    seed: Annotated[CountFromZero, FIXED_ON_RESUME, SHARED_BY_WORKERS] = 0
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8"] = "auto"
    fp8_min_width: Count = 2048
    fp8_emulate: bool = False
    compile: Annotated[bool | None, NO_EFFECT_ON_RESULT] = None
    document_mask: Annotated[bool, FIXED_ON_RESUME, SHARED_BY_WORKERS] = True
    validate_every: Annotated[CountFromZero | None, NO_EFFECT_ON_RESULT] = None
    validation_bytes: Annotated[Annotated[Count, Field(ge=16)] | None, INHERITED_BY_WORKERS] = None
    checkpoint_every: Annotated[StepsOrTime | None, NO_EFFECT_ON_RESULT] = None
    keep_checkpoints: Annotated[Annotated[Count, Field(ge=2)], NO_EFFECT_ON_RESULT] = 2
    max_hours: Annotated[Hours | None, NO_EFFECT_ON_RESULT] = None
    max_cost: Annotated[NonNegativeFloat | None, NO_EFFECT_ON_RESULT] = None
    tensorboard: Annotated[bool, NO_EFFECT_ON_RESULT] = False
    mlflow: Annotated[bool | str, NO_EFFECT_ON_RESULT, SECRET] = False
    wandb: Annotated[bool | str, NO_EFFECT_ON_RESULT] = False
    dpo_beta: Annotated[PositiveFloat | None, SHARED_BY_WORKERS] = None
    teacher: Annotated[str | None, MODEL_NAME] = None
    teacher_weight: Annotated[Fraction, SHARED_BY_WORKERS] = 0.75

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        given = [key for key in LENGTH_KEYS if getattr(self, key) is not None]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} each set the run's length: keep one")
        return self


class LayoutSpec(Section):
    dp: Degree | None = None
    tp: Degree = 1
    pp: Degree = 1
    cp: Degree = 1
    ep: Degree = 1
    sharding: Sharding | None = None
    shard_group: Degree | None = None
    schedule: Schedule | None = None
    virtual_stages: Degree | None = None
    recompute: Recompute = "none"
    offload: Offload = "none"
    offload_update: Literal["auto", "device", "host"] = "auto"
    hang_timeout: Time = "10 min"
    max_restarts: CountFromZero = 3

    @field_validator("schedule", mode="before")
    @classmethod
    def _any_case(cls, name: object) -> object:
        """Accept spellings such as GPipe and 1F1B."""
        return name.lower() if isinstance(name, str) else name


class Job(Section):
    model: ModelSpec = ModelSpec()
    data: DataSpec = DataSpec()
    train: TrainSpec = TrainSpec()
    lora: Annotated[LoraSpec | None, FIXED_ON_RESUME, SHARED_BY_WORKERS] = None
    layout: Annotated[LayoutSpec, NO_EFFECT_ON_RESULT] = LayoutSpec()
    diloco: Annotated[DilocoSpec, NO_EFFECT_ON_RESULT] = DilocoSpec()
    cluster: Annotated[ClusterSpec, NO_EFFECT_ON_RESULT] = ClusterSpec()
    fabric: FabricSpec | None = None
    traffic: TrafficSpec | None = None
    search: SearchSpec | None = None
