"""The job's `[lora]` section: low-rank adapters on frozen weights (arXiv 2106.09685)."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat

from forerun.job.section import Count, CountFromZero, Section

_ATTENTION, _FEED_FORWARD = ("q_proj", "k_proj", "v_proj", "o_proj"), ("gate_proj", "up_proj", "down_proj")
PROJECTIONS = _ATTENTION + _FEED_FORWARD
_GROUPS = {"all-linear": PROJECTIONS, "all": PROJECTIONS, "attention": _ATTENTION, "mlp": _FEED_FORWARD}
_GROUPS |= {"qkv_proj": _ATTENTION[:3], "gate_up_proj": _FEED_FORWARD[:2]}  # Phi's fused layers

Quantization = Literal["nf4", "int8", "int8_rowwise", "fp8_rowwise"]
# How frozen weights are stored for the products of each 8-bit `train.precision`.
ROWWISE_KINDS: dict[str, Quantization] = {"int8": "int8_rowwise", "fp8": "fp8_rowwise"}


def _projections(value: Any) -> tuple[str, ...]:
    """In one order, so that every spelling of the same targets compares equal."""
    names = value.split(",") if isinstance(value, str) else value if isinstance(value, list | tuple) else [value]
    chosen = {one for name in (str(name).strip() for name in names) for one in _GROUPS.get(name, (name,))}
    if not chosen or chosen - set(PROJECTIONS):
        unknown = "".join(f"{name!r:.40} cannot take an adapter; " for name in sorted(chosen - set(PROJECTIONS))[:1])
        raise ValueError(f"{unknown}expected some of {', '.join(PROJECTIONS)}, or all-linear, attention or mlp")
    return tuple(name for name in PROJECTIONS if name in chosen)


def _quantization(value: Any) -> Any:
    value = value.lower() if isinstance(value, str) else value
    return None if value is False or value == "none" else value


def _sorted_set(token_ids: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sorted(set(token_ids)))


class LoraSpec(Section):
    rank: Annotated[Count, Field(le=4096)] = 16
    alpha: PositiveFloat = 32.0  # the same at every rank, so that the best learning rate is too
    targets: Annotated[tuple[str, ...], BeforeValidator(_projections)] = PROJECTIONS
    quantize: Annotated[Quantization | None, BeforeValidator(_quantization)] = None
    # Tokens whose embedding and output rows are trained too. A new run fills in those that the model never learnt.
    token_ids: Annotated[tuple[CountFromZero, ...], AfterValidator(_sorted_set)] | None = None

    @property
    def is_rowwise(self) -> bool:
        return self.quantize in ROWWISE_KINDS.values()

    def for_precision(self, precision: str) -> "LoraSpec":
        """An 8-bit precision decides how the frozen weights are stored."""
        return self.model_copy(update={"quantize": ROWWISE_KINDS.get(precision, self.quantize)})
