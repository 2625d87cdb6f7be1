"""Conversations to tokens, and which of those the assistant wrote.

A turn is what the template adds to the prompt that asks for it. Some templates rewrite earlier turns, to drop their
reasoning; the conversation then gives several sequences, so that each turn is learnt as it will be asked for.
"""

import re
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError
from numpy.typing import NDArray

from forerun.data.chat_template import DEFAULT_TEMPLATE, compile_template
from forerun.data.conversations import Conversation, is_learnt
from forerun.data.tokenizer import Tokenizer
from forerun.job.errors import InputError

THINK, END_THINK = "<think>", "</think>"


class TemplateRefusalError(Exception):
    """The template cannot render this conversation."""


class Sequence(NamedTuple):
    ids: NDArray[np.int64]
    is_target: NDArray[np.bool_]


class _Rendered(NamedTuple):
    text: str
    turns: list[tuple[int, int]]  # the characters that the assistant wrote


class Chat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer if tokenizer.chat_template else tokenizer.with_chat_template(DEFAULT_TEMPLATE)
        try:
            self._template = compile_template(self.tokenizer.chat_template or "", tokenizer.named_tokens())
        except TemplateError as error:
            raise InputError(f"The tokenizer's chat template cannot be read: {error}.") from error
        self._special = tokenizer.special_tokens()
        self._any_special = re.compile("|".join(map(re.escape, sorted(self._special, key=len, reverse=True))))
        # Marks where text that spells a special token is cut, so that it stays text.
        self._cut = f"\x00{uuid.uuid4().hex}"

    def sequences(self, conversation: Conversation) -> list[Sequence]:
        return [self._encoded(rendered) for rendered in self._rendered(conversation)]

    def texts(self, conversation: Conversation) -> list[str]:
        return [rendered.text.replace(self._cut, "") for rendered in self._rendered(conversation)]

    def prompt_ids(self, messages: list[dict[str, Any]], opening: str = "") -> list[int]:
        """Asks for the assistant's next turn, which is to begin with `opening`."""
        try:
            text = self._render(self._as_text(messages), None, prompt=True) + opening
        except TemplateRefusalError as error:
            raise InputError(f"The prompt cannot be used: {error}.") from error
        return [int(token) for token in self._encoded(_Rendered(text, [])).ids]

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """The end token, and the one with which the template ends a turn."""
        exchange = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"}]
        ids, is_target = self.sequences({"messages": exchange})[0]
        last = int(ids[is_target][-1])
        return tuple(dict.fromkeys([self.tokenizer.end_id, *([last] if last in self._special.values() else [])]))

    def _render(self, messages: list[Any], tools: Any, prompt: bool) -> str:
        try:
            return self._template(messages=messages, tools=tools, add_generation_prompt=prompt)
        except Exception as error:  # a template is code, and can fail in any way
            raise TemplateRefusalError(f"the chat template refuses it ({error})") from error

    def _as_text(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._any_special.sub(lambda found: found[0][0] + self._cut + found[0][1:], value)
        if isinstance(value, dict):
            return {key: self._as_text(inner) for key, inner in value.items()}
        return [self._as_text(inner) for inner in value] if isinstance(value, list) else value

    def _rendered(self, conversation: Conversation) -> Iterator[_Rendered]:
        messages, tools = self._as_text(conversation["messages"]), self._as_text(conversation.get("tools"))
        text, turns = "", list[tuple[int, int]]()
        for index, message in enumerate(messages):
            if not is_learnt(index, message):
                continue
            prompt, whole = self._render(messages[:index], tools, True), self._with_turn(messages, index, tools)
            if not whole.startswith(text):
                yield _Rendered(text, turns)
                turns = []
            start = len(prompt) if whole.startswith(prompt) else _shared_length(prompt, whole)
            # What follows the token that ends the turn is the template's, not the assistant's.
            closed = whole.rstrip()
            text = closed if closed.endswith(tuple(self._special)) else whole
            turns.append((start, len(text)))
        if turns:
            yield _Rendered(text, turns)

    def _with_turn(self, messages: list[Any], index: int, tools: Any) -> str:
        """Where the template has no place for reasoning, it moves into the turn's content."""
        message, whole = messages[index], self._render(messages[: index + 1], tools, False)
        if (reasoning := message.get("reasoning_content")) and whole == self._render(
            [*messages[:index], message | {"reasoning_content": ""}], tools, False
        ):
            content = f"{THINK}\n{reasoning}\n{END_THINK}\n{message['content']}"
            messages[index] = message = message | {"content": content, "reasoning_content": ""}
            whole = self._render(messages[: index + 1], tools, False)
        if message.get("tool_calls") and whole == self._render(
            [*messages[:index], message | {"tool_calls": []}], tools, False
        ):
            raise TemplateRefusalError(
                "the chat template has no place for its tool calls, which would be learnt as silence"
            )
        if END_THINK in message["content"] and END_THINK not in whole:
            raise TemplateRefusalError("the chat template drops its reasoning, which could then not be learnt")
        return whole

    def _encoded(self, rendered: _Rendered) -> Sequence:
        pieces, first = rendered.text.split(self._cut), 0
        ids: list[int] = []
        ends: list[int] = []
        for piece, encoding in zip(pieces, self.tokenizer.encode_rendered(pieces), strict=True):
            ids += encoding.ids
            ends += [first + end for _, end in encoding.offsets]
            first += len(piece) + len(self._cut)
        # A token is the assistant's if it ends inside a turn.
        is_target = np.searchsorted(np.array(rendered.turns, np.int64).ravel(), ends) % 2 == 1
        is_target[:1] = False
        return Sequence(np.array(ids, np.int64), is_target)


def _shared_length(one: str, other: str) -> int:
    return next((at for at, (ours, theirs) in enumerate(zip(one, other, strict=False)) if ours != theirs), len(other))


def stop_ids_of(tokenizer: Tokenizer) -> tuple[int, ...]:
    """A template that is past reading must not keep a model from being exported."""
    with suppress(InputError, TemplateRefusalError, IndexError):
        if tokenizer.chat_template:
            return Chat(tokenizer).stop_ids
    return (tokenizer.end_id,)
