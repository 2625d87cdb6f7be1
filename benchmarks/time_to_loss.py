"""Training time to the validation loss that transformers' Llama reaches with AdamW at its best rate.

Both sides read the same rows, and both are exported and scored by the same code. Forerun has its defaults, and is
given ever more steps, each run from the start with its own schedule, until it reaches that loss.
"""

import math
import statistics
import tempfile
from functools import cache, partial
from pathlib import Path

import torch

from benchmarks.contenders import Forerun, Remote, Transformers, job_of
from benchmarks.targets import Result
from forerun.data import Prepared, RowOrder, prepare
from forerun.job.data_spec import DataSpec
from forerun.job.like import published_shape
from forerun.model.decoder import empty_decoder
from forerun.model.hf import import_weights
from forerun.model.stored import whole_parts
from forerun.release.evaluate import evaluate_texts
from forerun.release.loading import LanguageModel
from forerun.runs.listener import Listener
from forerun.train.batches import Rows

MODEL = {"layers": 4, "hidden": 128, "heads": 4, "kv_heads": 2, "ffn_hidden": 384, "vocab": 4096}
BATCH = {"seq_len": 128, "global_batch": 16}
_THEIR_STEPS = 400
_THEIR_RATES = (1.5e-3, 3e-3, 6e-3)
_OUR_STEPS = range(70, 401, 10)
_TURNS, _STEPS_A_TURN = 15, 4


@cache
def _order(data: Path) -> RowOrder:
    return RowOrder(Prepared.open(data), BATCH["seq_len"], seed=0)


def rows_of(data: Path, first: int, count: int) -> Rows:
    return _order(data).rows(first, count)


def their_rate(peak: float, step: int) -> float:
    """Warm-up over a tenth of the steps, then a cosine to a tenth of the peak."""
    progress = max(0.0, (step / _THEIR_STEPS - 0.1) / 0.9)
    return peak * min(10 * step / _THEIR_STEPS, 0.55 + 0.45 * math.cos(math.pi * progress))


def validation_loss(contender: Forerun | Transformers, data: Path) -> float:
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(contender, Forerun):
            contender.export(Path(folder))
        else:
            contender.model.save_pretrained(folder)
        decoder = empty_decoder(published_shape(folder), torch.device("cpu"))
        import_weights(decoder.shape, whole_parts(decoder), Path(folder))
    prepared = Prepared.open(data)
    return evaluate_texts(LanguageModel(decoder, prepared.tokenizer), prepared.validation_texts(), Listener()).loss


def _final_loss(contender: Remote, steps: int, data: Path) -> float:
    contender.train(steps)
    loss = contender.apply(validation_loss, data)[0]
    contender.close()
    return loss


def time_to_loss(text: Path) -> list[Result]:
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder)
        end_id = prepare(DataSpec(sources=[str(text)]), data, vocab=MODEL["vocab"]).tokenizer.end_id
        rows, llama = partial(rows_of, data), job_of(MODEL | {"qk_norm": False}, BATCH | {"steps": _THEIR_STEPS})

        def theirs(rate: float, compiled: bool = False) -> Remote:
            return Remote(Transformers, llama, rows, None, partial(their_rate, rate), compiled)

        def ours(steps: int) -> Remote:
            return Remote(Forerun, job_of(MODEL, BATCH | {"steps": steps}), rows, end_id)

        losses = {rate: _final_loss(theirs(rate), _THEIR_STEPS, data) for rate in _THEIR_RATES}
        print("transformers, loss by rate:", ", ".join(f"{rate:g}: {loss:.3f}" for rate, loss in losses.items()))
        best_rate = min(losses, key=losses.__getitem__)
        for steps in _OUR_STEPS:
            loss = _final_loss(ours(steps), steps, data)
            print(f"Forerun, {steps} steps: {loss:.3f}")
            if loss <= losses[best_rate]:
                break
        else:
            return [Result("CPU: sooner to the same loss", 0, 2.5, detail="the loss was not reached")]

        # All steps of a run cost the same, so a sample of them is timed, in turns. Compiling is not counted.
        runs = {"Forerun": (ours(steps), steps)}
        runs |= {label: (theirs(best_rate, label == "compiled"), _THEIR_STEPS) for label in ("eager", "compiled")}
        turns = [
            {label: run.train(_STEPS_A_TURN) * count / _STEPS_A_TURN for label, (run, count) in runs.items()}
            for _ in range(1 + _TURNS)
        ]
    for run, _ in runs.values():
        run.close()
    seconds = {label: statistics.mean(turn[label] for turn in turns[1:]) for label in runs}
    detail = f"loss {losses[best_rate]:.3f} in {steps} steps; " + ", ".join(
        f"{k} {s:.1f} s" for k, s in seconds.items()
    )
    sooner = min(seconds["eager"], seconds["compiled"]) / seconds["Forerun"]
    return [Result("CPU: sooner to the same loss", sooner, 2.5, detail=detail)]
