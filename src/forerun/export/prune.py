"""Structured pruning: remove the least important layers, feed-forward channels and experts."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from forerun.arch import params_total
from forerun.arch.families import family_of
from forerun.core.errors import InputError
from forerun.data.readers.files import read_items
from forerun.data.scored_tokens import Item, scored_text, tokenize_for_scoring
from forerun.evaluate.loss import evaluate_texts
from forerun.evaluate.reservoir import reservoir
from forerun.export.importance import measure_importance
from forerun.export.loading import open_model
from forerun.inference.language_model import LanguageModel
from forerun.inference.model_formats import check_new_folder
from forerun.job.data_spec import DataSpec
from forerun.job.shape import Shape
from forerun.model.decoder import Decoder, empty_decoder
from forerun.runs.listener import Listener

_CHANNEL_MULTIPLES = (32, 8, 1)  # quantization blocks and grouped GPU matmuls prefer the larger ones
_AMOUNT = re.compile(r"\s*(\d+(?:\.\d+)?|\.\d+)\s*(%?)\s*")
_PASSAGE_CHARACTERS = 4000
_MAX_READ_CHARACTERS = 200_000_000
_CHARACTERS_PER_TOKEN = 4
_HELD_OUT_FRACTION = 0.25


class PruneAmounts(NamedTuple):
    """How much to remove: a count, a fraction below 1, or a percentage."""

    layers: str | float | None = None
    ffn: str | float | None = None
    experts: str | float | None = None


def _removed(option: str, amount: str | float | None, total: int, min_kept: int = 1) -> float:
    if amount is None:
        return 0
    match = _AMOUNT.fullmatch(str(amount))
    if match is None or (not match[2] and float(match[1]) > 1 and not float(match[1]).is_integer()):
        raise InputError(f"--{option} {amount}: expected a count, a fraction like 0.25, or a percentage like 25%.")
    value = float(match[1])
    count = total * value / 100 if match[2] else total * value if value < 1 else value
    if not 0 < round(count) <= total - min_kept:
        raise InputError(
            f"--{option} {amount} would remove {round(count):,} of {total:,}. Remove 1 to {total - min_kept:,}."
        )
    return count


def _narrowed(width: int, kept_fraction: float) -> int:
    """Round to the largest multiple that is within 5% of the requested width."""
    wanted = width * kept_fraction
    widths = (max(1, round(wanted / multiple)) * multiple for multiple in _CHANNEL_MULTIPLES)
    return next((one for one in widths if abs(one - wanted) <= wanted / 20 and one < width), max(1, round(wanted)))


def _pruned_widths(shape: Shape, amounts: PruneAmounts) -> tuple[Shape, int]:
    """Return the shape with pruned widths but all its layers, and the number of layers to remove."""
    if amounts == PruneAmounts():
        raise InputError("Say what to remove: --layers, --ffn or --experts, as in --ffn 25%.")
    if amounts.experts is not None and shape.moe is None:
        raise InputError("--experts: the model has no experts. Use --layers or --ffn.")
    layers, moe = round(_removed("layers", amounts.layers, shape.layers)), shape.moe
    width = moe.expert_hidden if moe else shape.ffn_hidden
    kept_fraction = 1 - _removed("ffn", amounts.ffn, width) / width
    if kept_fraction < 1:
        shape = shape.model_copy(update={"ffn_hidden": _narrowed(shape.ffn_hidden, kept_fraction)})
    if moe:
        inner = _narrowed(moe.expert_hidden, kept_fraction) if kept_fraction < 1 else moe.expert_hidden
        experts = moe.experts - round(_removed("experts", amounts.experts, moe.experts, max(2, moe.top_k)))
        shared = moe.shared_hidden // moe.expert_hidden * inner
        widths = {"experts": experts, "expert_hidden": inner, "shared_hidden": shared}
        shape = shape.model_copy(update={"moe": moe.model_copy(update=widths)})
    return shape, layers


def _top_indices(scores: Tensor, count: int) -> Tensor:
    """Return the indices of the highest scores, in ascending order."""
    return scores.topk(count, dim=-1).indices.sort(dim=-1).values


def _kept_layers(shape: Shape, removed: int, importance: Mapping[str, Tensor]) -> list[int]:
    scores = torch.stack([importance[f"layers.{layer}"] for layer in range(shape.layers)])
    if shape.moe:  # keep one MoE layer, so that the model keeps its family
        scores[shape.moe.dense_layers + int(scores[shape.moe.dense_layers :].argmax())] = torch.inf
    kept: list[int] = _top_indices(scores, shape.layers - removed).tolist()
    return kept


def _with_layers(shape: Shape, kept: list[int]) -> Shape:
    global_layers = tuple(new for new, old in enumerate(kept) if old in shape.global_layers)
    nope_layers = tuple(new for new, old in enumerate(kept) if old in (shape.nope_layers or ()))
    keys = {"layers": len(kept), "global_layers": global_layers, "nope_layers": nope_layers or None}
    if len(global_layers) == len(kept):
        keys |= {"window": 0, "global_layers": ()}
    moe = shape.moe and shape.moe.model_copy(update={"dense_layers": sum(old < shape.moe.dense_layers for old in kept)})
    return shape.model_copy(update=keys | {"moe": moe})


def _slice_tensor(name: str, tensor: Tensor, size: torch.Size, importance: Mapping[str, Tensor]) -> Tensor:
    """Slice the original model's tensor `name` down to `size`."""
    if tensor.shape == size:
        return tensor
    owner, _, kind = name.removesuffix(".weight").rpartition(".")
    if tensor.ndim == 2 and kind.endswith("_proj"):
        axis = int(kind == "down_proj")
        return tensor.index_select(axis, _top_indices(importance[owner], size[axis]))
    experts = f"{name.partition('.mlp.')[0]}.mlp.experts"
    kept_e = _top_indices(importance[f"{experts}.whole"], size[0])
    if tensor.ndim < 3:  # the router and its bias
        return tensor[kept_e]
    axis = 2 if kind == "down_proj" else 1
    channels_ei = _top_indices(importance[experts][kept_e], size[axis])
    return tensor[kept_e].take_along_dim(channels_ei.unsqueeze(3 - axis), axis)


@torch.no_grad()
def prune_decoder(
    decoder: Decoder, amounts: PruneAmounts, importance: Mapping[str, Tensor]
) -> tuple[Decoder, list[int]]:
    """Return the pruned decoder and the indices of the layers that it keeps."""
    narrowed, removed = _pruned_widths(decoder.shape, amounts)
    kept = _kept_layers(decoder.shape, removed, importance)
    shape = _with_layers(narrowed, kept)
    family_of(shape)
    smaller, tensors = empty_decoder(shape, decoder.norm.weight.device), decoder.state_dict()
    for name, tensor in smaller.state_dict().items():
        old_name = re.sub(r"(?<=^layers\.)\d+", lambda layer: str(kept[int(layer[0])]), name)
        tensor.copy_(_slice_tensor(old_name, tensors[old_name], tensor.shape, importance))
    return smaller, kept


def _passages(items: Iterable[Item]) -> Iterator[Item]:
    left = _MAX_READ_CHARACTERS
    for item in items:
        if isinstance(item, str):
            yield from (item[start : start + _PASSAGE_CHARACTERS] for start in range(0, len(item), _PASSAGE_CHARACTERS))
        elif scored_text(item):
            yield item
        if (left := left - len(str(item))) < 0:
            return


def _sample(items: Iterable[Item], tokens: int) -> list[Item]:
    """Sample passages from the whole text: at least two, if it has that many."""
    kept, _ = reservoir(_passages(items), max(2, tokens // 16))
    wanted = tokens * _CHARACTERS_PER_TOKEN / (1 - _HELD_OUT_FRACTION)
    sizes = accumulate((len(str(passage)) for passage in kept), initial=0)
    return kept[: max(2, sum(before < wanted for before in sizes))]


def prune_model(
    name: str, text: DataSpec, amounts: PruneAmounts, tokens: int, out: Path, listener: Listener
) -> dict[str, Any]:
    check_new_folder(out)
    model = open_model(name, listener)
    shape = model.decoder.shape
    _pruned_widths(shape, amounts)
    passages = _sample(read_items(text, model.tokenizer), tokens)
    if len(passages) < 2:
        raise InputError(f"--text is too short to hold out a part. Give over {_PASSAGE_CHARACTERS:,} characters.")
    # Measure the loss on passages that are held out from the importance scores.
    split = max(1, round(_HELD_OUT_FRACTION * len(passages)))
    scored, measured = passages[:split], passages[split:]
    pairs = tokenize_for_scoring(model.tokenizer, measured).pairs
    rows = [ids[start : start + shape.context] for ids, _ in pairs for start in range(0, len(ids), shape.context)]

    def with_progress() -> Iterable[Any]:
        for done, row in enumerate(rows):
            listener.stage("Measuring importance", done, len(rows))
            yield row

    decoder, kept = prune_decoder(model.decoder, amounts, measure_importance(model.decoder, with_progress()))
    before = evaluate_texts(model, scored, listener)
    LanguageModel(decoder, model.tokenizer).export(out)
    del model, decoder
    written = open_model(str(out), listener)
    return {
        "path": str(out),
        "removed_layers": sorted(set(range(shape.layers)) - set(kept)),
        "measured_tokens": sum(map(len, rows)),
        "before": _summary(shape, before.loss),
        "after": _summary(written.decoder.shape, evaluate_texts(written, scored, listener).loss),
    }


def _summary(shape: Shape, loss: float) -> dict[str, Any]:
    experts = {"experts": shape.moe.experts, "expert_hidden": shape.moe.expert_hidden} if shape.moe else {}
    sizes = {"params_total": params_total(shape), "layers": shape.layers, "ffn_hidden": shape.ffn_hidden}
    return sizes | experts | {"loss": loss}
