"""Score a model on text."""

from collections.abc import Iterable, Iterator
from functools import partial

import torch

from forerun.job.errors import InputError
from forerun.model.kernels.cross_entropy import head_loss
from forerun.model.scoring import Score, scoring_batches
from forerun.release.loading import LanguageModel
from forerun.runs.listener import Listener

_GROUP_CHARACTERS = 2**22
_BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}


@torch.no_grad()
def evaluate_texts(model: LanguageModel, texts: Iterable[str], listener: Listener) -> Score:
    decoder, total = model.decoder, Score()
    device = decoder.norm.weight.device
    for group in _groups(texts):
        documents = model.tokenizer.encode_documents(group)
        for batch in scoring_batches(
            documents, model.tokenizer.end_id, decoder.shape.context, _BATCH_TOKENS[device.type]
        ):
            inputs, targets = (torch.from_numpy(plane).to(device) for plane in batch)
            nats = decoder(inputs, readout=partial(head_loss, targets=targets)).value
            total += Score(nats=float(nats), tokens=int((targets >= 0).sum()))
            listener.stage("Scoring tokens", total.tokens)
        total += Score(text_bytes=sum(len(text.encode()) for text in group), documents=len(group))
    if not total.tokens:
        raise InputError("There is no text to score in the files given to --text.")
    return total


def _groups(texts: Iterable[str]) -> Iterator[list[str]]:
    group, characters = [], 0
    for text in filter(None, texts):
        group.append(text)
        characters += len(text)
        if characters >= _GROUP_CHARACTERS:
            yield group
            group, characters = [], 0
    if group:
        yield group
