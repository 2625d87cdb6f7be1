"""Chat templates: render conversations as transformers does, adapted to what each template supports."""

import json
import re
from collections import deque
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import date
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from forerun.core.errors import InputError
from forerun.data.chat.messages import ROLES, Conversation, Message

THINK, END_THINK = "<think>", "</think>"
_DEFAULT_TURNS = (
    "{% if tools %}{{ '<|tools|>\\n' + tools | tojson + '\\n' }}{% endif %}"
    "{% for message in messages %}"
    "{{ '<|' + message.role + '|>\\n' }}"
    "{% if message.reasoning_content %}{{ '<think>\\n' + message.reasoning_content + '\\n</think>\\n' }}{% endif %}"
    "{{ message.content or '' }}"
    "{% for call in message.tool_calls or [] %}"
    "{{ '<call>' + (call.function or call) | tojson + '</call>' }}{% endfor %}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif %}"
)
# Some templates state today's date. The same conversations must give the same tokens on any day.
_STATED_DATE = date(2026, 1, 1)
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_PROBE = "Xq7probe"
_ASKED = {"role": "user", "content": "Hello"}
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


class ChatTemplateError(Exception):
    """The template cannot render this conversation."""


def default_template(adds_start: bool) -> str:
    """Return the template for a tokenizer without one. It starts and ends like a document, so needs no new token."""
    return ("{{ bos_token }}" if adds_start else "{{ eos_token }}") + _DEFAULT_TURNS


def example_tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": []}
    return {"type": "function", "function": {"name": name, "description": "A tool", "parameters": parameters}}


def example_call(name: str, value: str = "value") -> dict[str, Any]:
    return {"id": "call_0", "type": "function", "function": {"name": name, "arguments": {"key": value}}}


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _CallStyle(NamedTuple):
    """How a template expects tool calls. DeepSeek's need the first two options, and Mistral's the third."""

    arguments_as_string: bool = False
    null_content: bool = False
    ids_of_nine_characters: bool = False


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        """A template is untrusted code, so it runs in a sandbox."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        self._source = source
        self.uses_date, self._knows_think = "strftime_now" in source, END_THINK in source
        # transformers' generation tag marks the assistant's text and does not change the output.
        source = _GENERATION_TAG.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", source)
        functions = {"raise_exception": _raise, "strftime_now": _STATED_DATE.strftime}
        try:
            self._template = environment.from_string(source, globals={**functions, **named_tokens})
        except (TemplateError, RecursionError) as error:
            raise InputError(f"The tokenizer's chat template cannot be read: {error}.") from error

    def render(self, messages: list[Message], tools: Any = None, prompt: bool = False) -> str:
        try:
            return self._template.render(messages=messages, tools=tools, add_generation_prompt=prompt)
        except Exception as error:  # a template is code, and can fail in any way
            raise ChatTemplateError(f"the chat template rejects it ({error})") from error

    def _try_render(self, messages: list[Message], tools: Any = None) -> str:
        with suppress(ChatTemplateError):
            return self.render(messages, tools)
        return ""

    def turn_end(self, special_tokens: Collection[str]) -> str | None:
        """Return the first special token after a reply."""
        after = self._try_render([_ASKED, {"role": "assistant", "content": _PROBE}]).partition(_PROBE)[2]
        found = [token for token in special_tokens if token in after]
        return min(found, key=lambda token: (after.index(token), -len(token)), default=None)

    @cached_property
    def turn_markup(self) -> str:
        """What the template writes around the turns of a plain conversation."""
        turns = [_ASKED, {"role": "assistant", "content": "Hi"}] * 2
        return self._try_render(turns) + self._try_render([{"role": "system", "content": "Hello"}, *turns])

    @cached_property
    def all_markup(self) -> str:
        """The source, and the headers that a template may build from the name of a role."""
        headers = (self._try_render([_ASKED, {"role": role, "content": "Hi"}]) for role in ROLES)
        return self._source + "".join(headers)

    @cached_property
    def takes_tools(self) -> bool:
        return _PROBE in self._try_render([_ASKED], [example_tool(_PROBE)])

    @cached_property
    def _takes_reasoning(self) -> bool:
        return _PROBE in self._try_render([_ASKED, {"role": "assistant", "content": "Hi", "reasoning_content": _PROBE}])

    @cached_property
    def _takes_developer(self) -> bool:
        return _PROBE in self._try_render([{"role": "developer", "content": _PROBE}, _ASKED])

    @cached_property
    def _takes_bare_tools(self) -> bool:
        return _PROBE in self._try_render([_ASKED], [example_tool(_PROBE)["function"]])

    @cached_property
    def _call_style(self) -> _CallStyle:
        called: Message = {"role": "assistant", "content": "", "tool_calls": [example_call("f", _PROBE)]}
        for style in map(_CallStyle._make, product((False, True), repeat=3)):
            text = self._try_render(_in_style([_ASKED, called], style))
            if _PROBE in text and f"'key': '{_PROBE}'" not in text:  # not as Python prints a dict
                return style
        return _CallStyle()

    def adapted(self, conversation: Conversation) -> tuple[list[Message], Any]:
        """Return the messages and tools to render. Reasoning moves into the content if the template ignores it."""
        messages, tools = list(conversation["messages"]), conversation.get("tools")
        for at, message in enumerate(messages):
            if message["role"] == "developer" and not self._takes_developer:
                messages[at] = message | {"role": "system"}
            if message.get("reasoning_content") and not self._takes_reasoning:
                gap = "\n\n" if self._knows_think else "\n"
                content = f"{THINK}\n{message['reasoning_content']}\n{END_THINK}{gap}{message['content']}"
                messages[at] = message | {"content": content, "reasoning_content": ""}
        if any("tool_calls" in message for message in messages):
            messages = _in_style(messages, self._call_style)
        if tools and not self._takes_bare_tools:
            tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
        return messages, tools


def _in_style(messages: list[Message], style: _CallStyle) -> list[Message]:
    styled, short_ids, unanswered = [], dict[str, str](), deque[str]()
    for at, message in enumerate(messages):
        message = dict(message)
        if "tool_calls" in message:
            calls = message["tool_calls"] = [dict(call) for call in message["tool_calls"]]
            unanswered.clear()
            for number, call in enumerate(calls):
                if style.arguments_as_string:
                    call["function"] = call["function"] | {"arguments": _to_json(call["function"]["arguments"])}
                if style.ids_of_nine_characters:
                    given = call.get("id", "")
                    call["id"] = short_ids[given] = given if _SHORT_ID.fullmatch(given) else f"c{at:05d}{number:03d}"
                    unanswered.append(call["id"])
            if style.null_content and not message["content"]:
                message["content"] = None
        elif message["role"] == "tool" and unanswered:
            in_order, given = unanswered.popleft(), message.get("tool_call_id")
            message["tool_call_id"] = short_ids.get(given, in_order) if given else in_order
        styled.append(message)
    return styled
