"""Render conversations with a tokenizer's chat template, as transformers does."""

import json
import re
from collections.abc import Callable, Mapping
from datetime import date
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

# For a tokenizer that has none. It needs no new token: as in training on text, the end token opens and closes.
DEFAULT_TEMPLATE = (
    "{{ eos_token }}"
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


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def compile_template(source: str, special_tokens: Mapping[str, str]) -> Callable[..., str]:
    """Takes `messages`, `tools` and `add_generation_prompt`. A template is a stranger's code, so it is sandboxed."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    # transformers' own tag, which marks what the assistant wrote and changes no text.
    source = _GENERATION_TAG.sub(lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}", source)
    functions = {"raise_exception": _raise, "strftime_now": _STATED_DATE.strftime}
    return environment.from_string(source, globals={**functions, **special_tokens}).render
