"""Score a model on text."""

from collections.abc import Iterable, Iterator

from forerun.job.errors import InputError
from forerun.model.scoring import Score, summed_loss
from forerun.release.loading import LanguageModel
from forerun.runs.listener import Listener

_GROUP_CHARACTERS = 2**22
_BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}


def evaluate_texts(model: LanguageModel, texts: Iterable[str], listener: Listener) -> Score:
    total, batch_tokens = Score(), _BATCH_TOKENS[model.decoder.norm.weight.device.type]

    def show(tokens: int) -> None:
        listener.stage("Scoring tokens", total.tokens + tokens)

    for group in _groups(texts):
        documents = model.tokenizer.encode_documents(group)
        nats = summed_loss(model.decoder, documents, model.tokenizer.end_id, batch_tokens, show)
        total += Score(nats, sum(map(len, documents)), sum(len(text.encode()) for text in group), len(group))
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
