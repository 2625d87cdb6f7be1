"""Read a prepared dataset of questions: the training prompts by their index, and the held-out ones."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from forerun.data.chat.messages import plain_text
from forerun.data.folder import QUESTIONS, TOKENS, PreparedDataset
from forerun.data.readers.questions import Question
from forerun.data.token_stream import TokenStream, new_mapper

ASKED_KEY = "forerun_prompt"  # in a validation record


class Prompt(NamedTuple):
    question: Question
    ids: list[int]  # all that the model reads before its reply


def validation_record(prompt: Prompt, source: str, thinks: bool) -> dict[str, Any]:
    """Other commands read it as a conversation, whose reply is the answer."""
    question = prompt.question
    messages = [*question.messages, *({"role": "assistant", "content": answer} for answer in question.answers[:1])]
    asked = {"question": question.to_json(), "ids": prompt.ids, "thinks": thinks}
    return {"text": plain_text(messages), "messages": messages, "source": source, ASKED_KEY: asked}


def held_out_prompt(record: dict[str, Any]) -> Prompt:
    return Prompt(Question.from_json(record[ASKED_KEY]["question"]), record[ASKED_KEY]["ids"])


class QuestionStore:
    def __init__(self, prepared: PreparedDataset) -> None:
        self.lengths = prepared.sequence_lengths()
        shards = prepared.manifest["shards"]
        self.sources = np.repeat([shard["source"] for shard in shards], [shard["sequences"] for shard in shards])
        self._stream = TokenStream(prepared.shards, new_mapper())
        self._token_starts = np.cumsum(self.lengths) - self.lengths
        self._path = prepared.folder / TOKENS / QUESTIONS
        with self._path.open("rb") as file:
            line_bytes = np.fromiter(map(len, file), np.int64)
        self._line_starts = np.cumsum(line_bytes) - line_bytes

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> Prompt:
        with self._path.open("rb") as file:
            file.seek(self._line_starts[index])
            question = Question.from_json(file.readline())
        return Prompt(question, self._stream.read(int(self._token_starts[index]), int(self.lengths[index])).tolist())

    def spread_sample(self, count: int) -> list[Prompt]:
        """Evenly spaced prompts, so that every source has its part."""
        indices = np.linspace(0, len(self) - 1, min(count, len(self)), dtype=int)
        return [self[index] for index in indices]


def read_held_out_prompts(path: str) -> list[Prompt]:
    """From a file that holds validation records and nothing else."""
    with Path(path).open("rb") as file:
        return [held_out_prompt(json.loads(line)) for line in file]
