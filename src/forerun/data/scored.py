"""What a model is scored on: all of a document, or the assistant's part of a conversation."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.data.chat import Chat, TemplateRefusalError
from forerun.data.conversations import Conversation, plain_text
from forerun.data.rows import IGNORED_TARGET
from forerun.data.tokenizer import Tokenizer
from forerun.job.errors import InputError

Item = str | Conversation


class Scored(NamedTuple):
    pairs: list[tuple[NDArray[Any], NDArray[Any]]]  # inputs and targets
    texts: list[str]  # what the targets spell


def item_of(record: dict[str, Any]) -> Item:
    """From a line of a validation file."""
    return record if "messages" in record else str(record["text"])


def scored_text(item: Item) -> str:
    return item if isinstance(item, str) else plain_text(item, "assistant")


def to_score(tokenizer: Tokenizer, items: Sequence[Item]) -> Scored:
    documents = tokenizer.encode_documents([item for item in items if isinstance(item, str)])
    pairs: list[tuple[NDArray[Any], NDArray[Any]]] = [
        (np.concatenate(([tokenizer.end_id], document))[:-1], document) for document in documents
    ]
    if conversations := [item for item in items if not isinstance(item, str)]:
        chat = Chat(tokenizer)
        try:
            sequences = [sequence for one in conversations for sequence in chat.sequences(one)]
        except TemplateRefusalError as error:
            raise InputError(f"A conversation cannot be scored: {error}.") from error
        pairs += [(ids[:-1], np.where(is_target, ids, IGNORED_TARGET)[1:]) for ids, is_target in sequences]
    return Scored(pairs, [scored_text(item) for item in items])
