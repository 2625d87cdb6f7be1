"""`prune`: measure on the user's text, cut, write, and score what was written."""

import random
from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path
from typing import Any

from forerun.counts import params_total
from forerun.data.scored import Item, to_score
from forerun.job.errors import InputError
from forerun.job.shape import Shape
from forerun.release.evaluate import evaluate_texts
from forerun.release.importance import measure_importance
from forerun.release.loading import LanguageModel, check_new_folder, open_model
from forerun.release.prune import Amounts, pruned, smaller_widths
from forerun.runs.listener import Listener

_PASSAGE_CHARACTERS = 4000
_MOST_READ_CHARACTERS = 200_000_000
_CHARACTERS_A_TOKEN = 4
_SCORED_SHARE = 0.25


def _sample(items: Iterable[Item], tokens: int) -> list[Item]:
    """Passages from all over the text, not only from its start."""
    chooser, kept, seen, characters = random.Random(0), list[Item](), 0, 0
    most = max(2, tokens // 16)
    for item in items:
        starts = range(0, len(item), _PASSAGE_CHARACTERS)
        for passage in (
            [item[start : start + _PASSAGE_CHARACTERS] for start in starts] if isinstance(item, str) else [item]
        ):
            seen, characters = seen + 1, characters + len(str(passage))
            if len(kept) < most:
                kept.append(passage)
            elif (place := chooser.randrange(seen)) < most:
                kept[place] = passage
        if characters > _MOST_READ_CHARACTERS:
            break
    chooser.shuffle(kept)
    wanted = tokens * _CHARACTERS_A_TOKEN / (1 - _SCORED_SHARE)
    sizes = accumulate((len(str(passage)) for passage in kept), initial=0)
    return [passage for passage, before in zip(kept, sizes, strict=False) if before < wanted]


def prune_model(
    name: str, items: Iterable[Item], amounts: Amounts, tokens: int, out: Path, listener: Listener
) -> dict[str, Any]:
    check_new_folder(out)
    model = open_model(name, listener)
    shape = model.decoder.shape
    smaller_widths(shape, amounts)
    passages = _sample(items, tokens)
    if not passages:
        raise InputError("There is no text to measure on in the files given to --text.")
    # The loss is of other passages than those that chose the cut.
    split = max(1, round(_SCORED_SHARE * len(passages)))
    scored, measured = passages[:split], passages[split:] or passages
    pairs = to_score(model.tokenizer, measured).pairs
    rows = [
        inputs[start : start + shape.context] for inputs, _ in pairs for start in range(0, len(inputs), shape.context)
    ]

    def with_progress() -> Iterable[Any]:
        for done, row in enumerate(rows):
            listener.stage("Measuring importance", done, len(rows))
            yield row

    decoder, kept = pruned(model.decoder, amounts, measure_importance(model.decoder, with_progress()))
    before = evaluate_texts(model, scored, listener)
    LanguageModel(decoder, model.tokenizer).export(out)
    del model, decoder
    written = open_model(str(out), listener)
    return {
        "path": str(out),
        "removed_layers": sorted(set(range(shape.layers)) - set(kept)),
        "measured_tokens": sum(map(len, rows)),
        "before": _figures(shape, before.loss),
        "after": _figures(written.decoder.shape, evaluate_texts(written, scored, listener).loss),
    }


def _figures(shape: Shape, loss: float) -> dict[str, Any]:
    experts = {"experts": shape.moe.experts, "expert_hidden": shape.moe.expert_hidden} if shape.moe else {}
    return {
        "params_total": params_total(shape),
        "layers": shape.layers,
        "ffn_hidden": shape.ffn_hidden,
        **experts,
        "loss": loss,
    }
