"""The held-out documents that a run is scored on."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext

import torch

from forerun.data import Prepared
from forerun.job.files import write_atomically
from forerun.job.resolved import ResolvedTrain
from forerun.model.decoder import Decoder
from forerun.model.scoring import Score, summed_loss
from forerun.runs.folder import RunFolder


def _first_bytes(texts: Iterable[str], most_bytes: int) -> Iterator[str]:
    for text in texts:
        encoded = text.encode()
        if kept := encoded[:most_bytes].decode(errors="ignore"):
            yield kept
        most_bytes -= len(encoded)
        if most_bytes <= 0:
            return


class Validation:
    def __init__(self, prepared: Prepared, settings: ResolvedTrain) -> None:
        self.texts = list(_first_bytes(prepared.validation_texts(), settings.validation_bytes))
        self._documents = prepared.tokenizer.encode_documents(self.texts)
        self._end_id = prepared.tokenizer.end_id
        self._batch_tokens = settings.micro_batch * settings.seq_len

    def write(self, run: RunFolder) -> None:
        write_atomically(run.validation_file, "".join(json.dumps({"text": text}) + "\n" for text in self.texts))

    def score(self, model: Decoder, compiled: bool, on_tokens: Callable[[int, int], None]) -> Score:
        tokens = sum(len(document) for document in self._documents)
        # Batches here come in many sizes, and each would be compiled anew.
        with torch.compiler.set_stance("force_eager") if compiled else nullcontext():
            nats = summed_loss(
                model, self._documents, self._end_id, self._batch_tokens, lambda done: on_tokens(done, tokens)
            )
        return Score(nats, tokens, sum(len(text.encode()) for text in self.texts), len(self.texts))
