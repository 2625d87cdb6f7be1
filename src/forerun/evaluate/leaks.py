"""Find the questions that a dataset trains on. Its tokens are searched, so its source files are not needed."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

import numpy as np

from forerun.data import PreparedDataset
from forerun.data.passage_search import find_passages
from forerun.data.prompter import Prompter
from forerun.data.readers.questions import Question
from forerun.runs.listener import Listener

_MIN_QUOTED_CHARACTERS = 40  # shorter texts turn up inside others by chance


def find_leaked_questions(questions: Sequence[Question], prepared: PreparedDataset, listener: Listener) -> list[int]:
    """The indices of those that are a conversation's prompt or, if long enough, a part of any training text."""
    passages = list(_quoted_passages(questions, prepared))
    if prepared.is_chat:
        passages += _prompt_passages(questions, Prompter(prepared.tokenizer, is_chat=True))
    found = find_passages(
        prepared,
        [np.array(ids, np.int64) for _, ids in passages],
        lambda done, total: listener.stage("Looking for the questions in the training data", done, total),
    )
    return sorted({passages[number][0] for number in found})


def _quoted_passages(questions: Sequence[Question], prepared: PreparedDataset) -> Iterator[tuple[int, list[int]]]:
    """A text has other tokens after a space than at the start of a line."""
    for index, question in enumerate(questions):
        text = question.text.strip()
        is_one_turn = sum(message["role"] != "system" for message in question.messages) == 1
        if is_one_turn and len(text) >= _MIN_QUOTED_CHARACTERS:
            for ids in prepared.tokenizer.encode_documents([text, f" {text}"]):
                yield index, ids.tolist()


def _count_common(sequences: list[list[int]]) -> int:
    """The tokens with which they all start."""
    return len(list(takewhile(lambda tokens: len(set(tokens)) == 1, zip(*sequences, strict=False))))


def _prompt_passages(questions: Sequence[Question], prompter: Prompter) -> Iterator[tuple[int, list[int]]]:
    """The turns, without any system message, between the template's tokens on either side."""
    probes = [prompter.prompt_ids(Question([{"role": "user", "content": text}], ())) for text in ("a", "7")]
    for index, question in enumerate(questions):
        turns = [message for message in question.messages if message["role"] != "system"]
        ids = prompter.prompt_ids(Question(turns, ()))
        before = _count_common([ids, *probes])
        after = _count_common([sequence[::-1] for sequence in (ids, *probes)])
        yield index, ids[max(0, before - 2) : len(ids) - max(0, after - 1)]
