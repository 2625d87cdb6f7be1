"""Put tool calls and their results in the form that a chat template expects."""

import json
import re
from collections import deque
from itertools import takewhile
from typing import Any, NamedTuple

from forerun.data.chat.messages import Message

_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


class CallStyle(NamedTuple):
    arguments_as_string: bool = False  # DeepSeek
    null_content: bool = False  # DeepSeek
    ids_of_nine_characters: bool = False  # Mistral
    names_in_ids: bool = False  # Kimi writes only a call's id, and Gemma 4 finds a result's function by it


def in_style(messages: list[Message], style: CallStyle) -> list[Message]:
    styled = []
    new_ids: dict[str, str] = {}
    unanswered: deque[str] = deque()
    earlier_calls = 0
    for at, message in enumerate(messages):
        message = dict(message)
        if "tool_calls" in message:
            calls = message["tool_calls"] = [dict(call) for call in message["tool_calls"]]
            unanswered.clear()
            for number, call in enumerate(calls):
                given = call.get("id", "")
                if style.arguments_as_string:
                    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
                    call["function"] = call["function"] | {"arguments": arguments}
                if style.ids_of_nine_characters:
                    call["id"] = given if _SHORT_ID.fullmatch(given) else f"c{at:05d}{number:03d}"
                elif style.names_in_ids:
                    call["id"] = f"functions.{call['function']['name']}:{earlier_calls + number}"
                else:
                    continue
                new_ids[given] = call["id"]
                unanswered.append(call["id"])
            earlier_calls += len(calls)
            if style.null_content and not message["content"]:
                message["content"] = None
        elif message["role"] == "tool" and unanswered:
            in_order = unanswered.popleft()
            given = message.get("tool_call_id")
            message["tool_call_id"] = new_ids.get(given, in_order) if given else in_order
        styled.append(message)
    return styled


def one_call_at_a_time(messages: list[Message]) -> list[Message]:
    """Turn parallel calls, if each has its result, into a sequence of single calls."""
    rewritten = []
    at = 0
    while at < len(messages):
        message = messages[at]
        calls = message.get("tool_calls") or []
        at += 1
        results = list(takewhile(lambda later: later["role"] == "tool", messages[at : at + len(calls)]))
        if len(calls) < 2 or len(results) < len(calls):
            rewritten.append(message)
            continue
        for call, result in zip(calls, _in_order_of(calls, results), strict=True):
            rewritten += [message | {"tool_calls": [call]}, result]
            message = {key: value for key, value in message.items() if key != "reasoning_content"} | {"content": ""}
        at += len(results)
    return rewritten


def _in_order_of(calls: list[dict[str, Any]], results: list[Message]) -> list[Message]:
    by_id = {result.get("tool_call_id"): result for result in results}
    ids = [call.get("id") for call in calls]
    has_ids = len(by_id) == len(results) and by_id.keys() == set(ids)
    return [by_id[call_id] for call_id in ids] if has_ids else results
