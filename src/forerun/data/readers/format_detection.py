"""Detect a file's record format and content fields from its first records. Ambiguous files are rejected."""

import ast
import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from forerun.core.errors import InputError
from forerun.data.chat.messages import is_blank, is_message_list, messages_of, parse_bool, parse_nested
from forerun.data.readers.label_tables import labels_of, named_labels
from forerun.data.readers.records import (
    CALL_NAMES,
    CHAT_NAMES,
    CHOSEN_NAMES,
    EXTRA_FIELDS,
    INPUT_NAMES,
    LABEL_TEXT_NAMES,
    PROMPT_NAMES,
    REJECTED_NAMES,
    REPLY_NAMES,
    folded,
)
from forerun.data.readers.transcripts import is_glaive_chat, is_transcript, shared_start
from forerun.job.data_spec import DataSpec

# Two words in a row, or a run of a script that has no spaces. Ids, dates, labels and URLs have neither.
_PROSE = re.compile(r"[^\W\d_]\W?\s+\W?[^\W\d_]|[^\x00-\x7f]{8}")
_RENDERED_CHAT = re.compile(
    r"\s*(?:<s>|<bos>|<\|begin_of_text\|>)?\s*(<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>|\[INST\]"
    r"|<\|(?:system|user)\|>|<\uff5c(?:User|begin\u2581of\u2581sentence)\uff5c>)"
)
# The minimum share of a record's prose that the detected fields must contain.
_MIN_SHARE, _MIN_SHARE_IF_CALLED_TEXT = 0.5, 0.2
_MIN_SHARE_WITH_PROMPT = 0.9  # of the preference pairs that have no prompt field
_PAIR_ADVICE = "For a prompt and its reply, set data.prompt_field and data.completion_field."
_REJECTED_ADVICE = "For preference pairs, also set data.rejected_field."
CHOSEN_ONLY_ADVICE = (
    'To fine-tune on the chosen replies only, set data.completion_field = "chosen" and '
    'data.ignore_fields = ["rejected"].'
)


class RecordFormat(NamedTuple):
    """A record format and its fields, by normalized name."""

    format: str
    text: tuple[str, ...] = ()
    chat: str | None = None
    prompt: tuple[str, ...] = ()
    reply: str | None = None
    is_chatml: bool = False  # `text` holds conversations
    rejected: str | None = None  # of a preference pair. If None, `reply` lists both replies
    is_label: bool = False  # `reply` may be a list of classes

    @property
    def names(self) -> list[str]:
        return [name for name in (*self.text, self.chat, *self.prompt, self.reply, self.rejected) if name]


def chat_marker(text: Any) -> str | None:
    """Return the special token that starts an already rendered conversation, if the text is one."""
    found = _RENDERED_CHAT.match(text[:200]) if isinstance(text, str) else None
    return found[1] if found else None


def rendered_chat_error(place: str, marker: str) -> InputError:
    return InputError(
        f"{place} contains conversations already rendered by a chat template, with {marker}. Save them as JSON "
        'lines of {"messages": [...]}, or set data.format = "text" to train on all of it as plain text.'
    )


def _prose_size(value: Any, depth: int = 0) -> int:
    if isinstance(value, str):
        return len(value) if _PROSE.search(value[:2000]) else 0
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return sum(_prose_size(one, depth + 1) for one in inner) if depth < 8 else 0


class _Sample:
    def __init__(self, records: Sequence[dict[str, Any]], spec: DataSpec, place: str) -> None:
        self.spec, self.place, ignored = spec, place, set(map(folded, spec.ignore_fields))
        self._spelled = {folded(name): name for record in records for name in record}
        self.columns = {
            name: [next((record[key] for key in record if folded(key) == name), None) for record in records]
            for name in self._spelled
            if name not in ignored
        }
        self._records = records

    def listed(self, names: Iterable[str] | None = None) -> str:
        spelled = [self._spelled[name] for name in (self._spelled if names is None else names)]
        return ", ".join(repr(name[:40]) for name in spelled[:12]) + ", ..." * (len(spelled) > 12) or "none"

    def spelling(self, name: str) -> str:
        return self._spelled[name][:40]

    def as_toml(self, names: Iterable[str]) -> str:
        return json.dumps([self.spelling(name) for name in names][:12], ensure_ascii=False)

    def filled(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if not all(map(is_blank, self.columns.get(name, ())))]

    def has_all(self, names: Sequence[str]) -> bool:
        return bool(names) and all(name in self.columns for name in names)

    def holds_messages(self, name: str) -> bool:
        return any(is_message_list(parse_nested(value)) for value in self.columns[name])

    def input_error(self, text: str) -> InputError:
        return InputError(f"{self.place}: {text}")

    def check_spelled_once(self, names: list[str]) -> None:
        for record in self._records:
            for name in names:
                if len(spellings := [key for key in record if folded(key) == name]) > 1:
                    listed = ", ".join(map(repr, spellings))
                    raise self.input_error(f"the fields {listed} are ambiguous. Rename one, or set data.text_field.")

    def prose_sizes(self) -> dict[str, int]:
        return {name: size for name, values in self.columns.items() if (size := _prose_size(values))}


def choose_fields(
    records: Sequence[dict[str, Any]], spec: DataSpec, place: str, is_instruct: bool = False
) -> RecordFormat:
    """Fields named in the job apply only to files that have them, so one job can mix several formats.

    For an instruct model, a table of texts and their labels is read as prompts and replies.
    """
    sample, named_text = _Sample(records, spec, place), tuple(map(folded, spec.text_fields))
    may_be_text = sample.has_all(named_text) and spec.format != "preference"
    if may_be_text and (spec.format == "text" or not sample.holds_messages(named_text[0])):
        return _as_text(sample, named_text)
    if spec.format != "text" and (choice := _preference(sample) or _conversation(sample)):
        sample.check_spelled_once(choice.names)
        _check_verdicts(sample, choice)
        return choice
    if spec.format != "text" and (choice := _labelled_texts(sample, is_instruct)):
        sample.check_spelled_once(choice.names)
        return choice
    if "text" not in sample.columns or named_text:
        for key in ("text_field", "prompt_field", "completion_field", "rejected_field"):
            names = [wanted] if isinstance(wanted := getattr(spec, key), str) else wanted or []
            if missing := [name for name in names if folded(name) not in sample.columns]:
                raise InputError(f'{place} has no field "{missing[0]}", only {sample.listed()}. Correct data.{key}.')
        if spec.format not in (None, "text"):
            raise sample.input_error(
                f"{sample.listed()} are not the fields of data.format = {spec.format}. {_PAIR_ADVICE}"
            )
    name = _text_field(sample)
    sample.check_spelled_once([name])
    return _as_text(sample, (name,))


def parse_verdict(label: Any, choice: RecordFormat) -> bool | None:
    """Whether a label marks its reply as good. Outside the layout of KTO data, 0 and 1 may be classes."""
    number = str(label).strip().removesuffix(".0")
    return number == "1" if choice.reply == "completion" and number in ("0", "1") else parse_bool(label)


def _check_verdicts(sample: _Sample, choice: RecordFormat) -> None:
    """Skipping each record whose label cannot be read would leave none."""
    for name in sample.filled(name for name, role in EXTRA_FIELDS.items() if role == "label"):
        labels = [label for label in sample.columns[name] if not is_blank(label)]
        is_reply = name in choice.names or choice.reply in LABEL_TEXT_NAMES
        unread = [
            label for label in labels if parse_verdict(label, choice) is None and not is_blank(parse_nested(label))
        ]
        if not is_reply and 2 * len(unread) > len(sample.columns[name]):
            raise sample.input_error(
                f"{sample.listed([name])} is {unread[0]!r:.40}. If it marks good and bad replies, write true and "
                "false. If it should not affect training, add it to data.ignore_fields."
            )


def _labelled_texts(sample: _Sample, is_instruct: bool) -> RecordFormat | None:
    """Naming the prompt or the reply in the job is enough, with any model, if the other is clear."""
    spec = sample.spec
    prompts = [name for name in map(folded, spec.prompt_field) if name in sample.columns]
    replies = [name for name in [folded(spec.completion_field or "")] if name in sample.columns]
    if len(prompts) < len(spec.prompt_field) or len(replies) < bool(spec.completion_field):
        if "text" not in sample.columns:
            return None
        prompts = replies = []  # the names are for the job's other files
    is_named = bool(prompts or replies)
    if not (is_named or is_instruct):
        return None
    labels = replies or named_labels({name: values for name, values in sample.columns.items() if name not in prompts})
    texts = [name for name in sample.filled(["text"]) or sample.prose_sizes() if name not in labels]
    if not prompts and (len(texts) != 1 or any(map(chat_marker, sample.columns[texts[0]]))):
        return None
    prompts = prompts or texts
    if not is_named:
        found = labels_of(sample.columns, prompts[0])
        if found is None or _repeats(sample, prompts[0], found.names[0], min_characters=20):
            return None
        labels = found.names
        if not found.is_certain:
            raise sample.input_error(
                f"{sample.listed(labels)} could be the label of {sample.listed(prompts)}, or metadata. To teach the "
                f'model to answer with the label, set data.completion_field = "{sample.spelling(labels[0])}". To train '
                'on the text alone, set data.format = "text".'
            )
    if len(labels) != 1:
        raise sample.input_error(f"the reply could be any of {sample.listed()}. Name it in data.completion_field.")
    return RecordFormat("prompt_completion", prompt=tuple(prompts), reply=labels[0], is_label=True)


def _as_text(sample: _Sample, names: tuple[str, ...]) -> RecordFormat:
    markers = [marker for value in sample.columns[names[0]] if (marker := chat_marker(value))]
    if sample.spec.format == "text" or 2 * len(markers) <= len(sample.columns[names[0]]):
        return RecordFormat("text", names)
    if markers[0] != "<|im_start|>" or len(names) > 1:
        raise rendered_chat_error(f"{sample.place}: {sample.listed(names[:1])}", markers[0])
    return RecordFormat("messages", names, is_chatml=True)


def _text_field(sample: _Sample) -> str:
    sizes = sample.prose_sizes()
    strings = [name for name, values in sample.columns.items() if any(isinstance(value, str) for value in values)]
    candidates = ["text"] if "text" in sample.columns else [name for name in strings if name in sizes]
    if len(candidates) > 1:
        candidates = [name for name in candidates if not _holds_labels(sample.columns[name])] or candidates
    candidates = candidates or (strings if len(sample.columns) == 1 else [])
    joined = f"To join them into one document, set data.text_field = {sample.as_toml(sizes)}."
    if len(candidates) > 1:
        raise sample.input_error(f"{sample.listed(sizes)} all contain text. {_PAIR_ADVICE} {_REJECTED_ADVICE} {joined}")
    nested = [name for name, values in sample.columns.items() if isinstance(parse_nested(values[0]), dict)]
    if nested and set(candidates) <= set(nested) and "text" not in candidates and sample.spec.format != "text":
        raise sample.input_error(
            f"the text is nested in {sample.listed(nested)}. Save each of its parts as a field of its own, as "
            f"Dataset.flatten() does. {_PAIR_ADVICE}"
        )
    if not candidates:
        fix = f"Name it in data.text_field, if it is a list of paragraphs in {sample.listed(sizes)}" if sizes else ""
        raise sample.input_error(
            f"no field looks like text among {sample.listed()}. "
            f"{fix or 'Set data.text_field'}, or skip the file with data.exclude."
        )
    (name,) = candidates
    min_share = _MIN_SHARE_IF_CALLED_TEXT if name == "text" else _MIN_SHARE
    own_size = sum(len(value) for value in sample.columns[name] if isinstance(value, str))
    others = {other: size for other, size in sizes.items() if other != name and not _repeats(sample, other, name)}
    if own_size < min_share * (own_size + sum(others.values())):
        raise sample.input_error(
            f"most of the text is in {sample.listed(others)}, not in {sample.listed([name])}. {joined}"
        )
    is_half = name in (*PROMPT_NAMES, *INPUT_NAMES, *REPLY_NAMES) or EXTRA_FIELDS.get(name) == "system"
    if is_half and len(sample.columns) > 1 and sample.spec.format != "text":
        raise sample.input_error(
            f"{sample.listed([name])} looks like only a prompt or only a reply, and the fields are {sample.listed()}. "
            f'{_PAIR_ADVICE} If it is a whole document, set data.format = "text".'
        )
    return name


def _holds_labels(values: list[Any]) -> bool:
    """Whether a column holds labels: mostly single words, and a few short phrases such as "photo caption"."""
    strings = [value for value in values if isinstance(value, str) and value.strip()]
    return max(map(len, strings)) <= 40 and 2 * sum(bool(_PROSE.search(one)) for one in strings) < len(strings)


def _repeats(sample: _Sample, other: str, used: str, min_characters: int = 0) -> bool:
    """Whether another field is the same content in another form, as Alpaca's `text` and a page's HTML are."""
    pairs = list(zip(sample.columns[other], sample.columns[used], strict=True))
    copies = [(copy, _last_words(own)) for copy, own in pairs if isinstance(copy, str)]
    return 2 * sum(len(words) >= min_characters and words in copy for copy, words in copies) > len(pairs)


def _last_words(value: Any) -> str:
    if is_message_list(messages := parse_nested(value)) and isinstance(messages[-1], dict):
        value = messages[-1].get("content") or messages[-1].get("value")
    words = value.strip()[-40:] if isinstance(value, str) else ""
    return words or "\0"


def two_replies(value: Any) -> list[str] | None:
    """Parse a list of the chosen and the rejected reply, which a table stores as a string."""
    value = parse_nested(value)
    if isinstance(value, str) and value.startswith('["') and value.endswith("]"):  # as Python prints an apostrophe
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(value)
    return value if isinstance(value, list) and len(value) == 2 and all(isinstance(one, str) for one in value) else None


def _preference(sample: _Sample) -> RecordFormat | None:
    spec, named = sample.spec, folded(sample.spec.completion_field or "")
    chosen = [named] if named in sample.columns else sample.filled(CHOSEN_NAMES)
    named_rejected = folded(spec.rejected_field or "")
    rejected = [named_rejected] if named_rejected in sample.columns else sample.filled(REJECTED_NAMES)
    if spec.rejected_field and not rejected and named in sample.columns:
        raise sample.input_error(
            f'no field "{spec.rejected_field}" among {sample.listed()}. Correct data.rejected_field.'
        )
    chosen = [name for name in chosen if name not in rejected]
    if not rejected and set(chosen) & set(CHOSEN_NAMES) and not named:  # the first rejected replies may be empty
        rejected = [name for name in REJECTED_NAMES if name in sample.columns][:1]
    chosen = chosen or [name for name in sample.filled(REPLY_NAMES) if name not in rejected]
    if not rejected and not _lists_both_replies(sample, chosen):
        if spec.format == "preference":
            raise _no_pairs_error(sample)
        return None
    if rejected and spec.format not in (None, "preference"):
        raise sample.input_error(
            f"{sample.listed(rejected)} contains rejected replies, which data.format = {spec.format} does not read. "
            f'To train on the pairs, set data.format = "preference". {CHOSEN_ONLY_ADVICE}'
        )
    for names, role in ((chosen, "chosen"), (rejected, "rejected")):
        if len(names) > 1:
            raise sample.input_error(
                f"{sample.listed(names)} could each be the {role} reply. List all but one in data.ignore_fields."
            )
    chats = [name for name in sample.filled(CHAT_NAMES) if _is_nested(sample.columns[name])][:1]
    if not chosen:
        if not chats or _ends_unanswered(sample, chats[0]):
            raise sample.input_error(
                f"{sample.listed(rejected)} contains rejected replies, but none of {sample.listed()} looks like the "
                "chosen reply. Name it in data.completion_field."
            )
        return RecordFormat("preference", chat=chats[0], rejected=rejected[0])
    choice = RecordFormat("preference", reply=chosen[0], rejected=next(iter(rejected), None))
    return _with_pair_prompt(sample, choice, chats)


def _lists_both_replies(sample: _Sample, replies: list[str]) -> bool:
    """Older LLaMA-Factory datasets have `output: [chosen, rejected]`."""
    if len(replies) != 1 or sample.spec.format not in (None, "preference"):
        return False
    values, is_asked_for = sample.columns[replies[0]], sample.spec.format == "preference"
    if is_asked_for or replies != ["output"]:
        return is_asked_for and any(map(two_replies, values))
    if all(isinstance(value, str) and two_replies(value) for value in values):
        raise sample.input_error(
            f"each {sample.listed(replies)} is a string that lists two texts. If they are the chosen and the rejected "
            'reply, set data.format = "preference". If the list is the reply, set data.format = "alpaca".'
        )
    return 2 * sum(isinstance(value, list) and bool(two_replies(value)) for value in values) > len(values)


def _no_pairs_error(sample: _Sample) -> InputError:
    if labels := sample.filled(name for name, role in EXTRA_FIELDS.items() if role == "label"):
        return sample.input_error(
            f"{sample.listed(labels)} marks single replies as good or bad. That is unpaired (KTO) data, and DPO needs "
            "a chosen and a rejected reply in each record. To fine-tune on the good replies, unset data.format."
        )
    return sample.input_error(
        f'data.format = "preference" needs the fields "chosen" and "rejected", and {sample.listed(sample.columns)} '
        "are the fields that can be read. Name them in data.completion_field and data.rejected_field, or unset "
        "data.format."
    )


def _has_prompt(reply: Any) -> bool:
    """Whether a reply's field holds the whole conversation."""
    with suppress(ValueError, IndexError):
        return is_transcript(reply) or messages_of(reply)[0]["role"] in ("system", "developer", "user")
    return is_message_list(parse_nested(reply))  # so that reading it reports the malformed message


def _with_pair_prompt(sample: _Sample, choice: RecordFormat, chats: list[str]) -> RecordFormat:
    assert choice.reply
    named, replies = [folded(name) for name in sample.spec.prompt_field], sample.columns[choice.reply]
    if sample.has_all(named):
        return choice._replace(prompt=(*named, *(n for n in INPUT_NAMES if n in sample.columns and n not in named)))
    prompts = [name for name in chats if _ends_unanswered(sample, name)] or sample.filled(PROMPT_NAMES)
    # A few malformed records are reported by line, when they are read.
    if 2 * sum(map(_has_prompt, replies)) > sum(not is_blank(reply) for reply in replies):
        return choice._replace(prompt=tuple(prompts[:1]))
    if named:
        missing = next(name for name in sample.spec.prompt_field if folded(name) not in sample.columns)
        raise InputError(f'{sample.place} has no field "{missing}", only {sample.listed()}. Correct data.prompt_field.')
    if len(prompts) > 1:
        raise _several_prompts_error(sample, prompts)
    inputs = [name for name in INPUT_NAMES if name in sample.columns]
    if prompts or sample.filled(inputs):
        return _if_most_is_used(sample, choice._replace(prompt=(*prompts, *inputs)))
    if chats:
        return choice._replace(chat=chats[0])
    both = zip(replies, sample.columns.get(choice.rejected or "", replies), strict=True)
    shared = sum(
        isinstance(one, str) and isinstance(other, str) and bool(shared_start(one, other)) for one, other in both
    )
    unused = [name for name in sample.prose_sizes() if name not in (*choice.names, *EXTRA_FIELDS)]
    if unused or not choice.rejected or shared < _MIN_SHARE_WITH_PROMPT * len(replies):
        advice = f"If both replies start with it, list {sample.listed(unused)} in data.ignore_fields." if unused else ""
        raise sample.input_error(
            f"no field looks like the prompt among {sample.listed()}. Name it in data.prompt_field. {advice}".strip()
        )
    return choice


def _several_prompts_error(sample: _Sample, prompts: list[str]) -> InputError:
    return sample.input_error(
        f"{sample.listed(prompts)} could each be the prompt. To join them, set data.prompt_field = "
        f"{sample.as_toml(prompts)}."
    )


def _conversation(sample: _Sample) -> RecordFormat | None:
    spec = sample.spec
    prompt, reply = tuple(map(folded, spec.prompt_field)), spec.completion_field and folded(spec.completion_field)
    is_named = sample.has_all([*prompt, *filter(None, [reply])])
    if not is_named and (prompt or reply) and not sample.filled(CHAT_NAMES):
        return None
    replies = [reply] if reply and is_named else sample.filled(REPLY_NAMES) or sample.filled(CALL_NAMES)
    prompts = list(prompt) if prompt and is_named else sample.filled(PROMPT_NAMES)
    wants_pair = is_named or (spec.format in ("alpaca", "prompt_completion") and replies)
    if not wants_pair and (chat := _chat_field(sample, is_pair=bool(prompts and replies))):
        if not (replies and _ends_unanswered(sample, chat)):
            values = map(parse_nested, sample.columns[chat])
            is_sharegpt = any(is_message_list(value) and "from" in value[0] for value in values)
            return _if_most_is_used(sample, RecordFormat("sharegpt" if is_sharegpt else "messages", chat=chat))
        prompts = [chat]
    inputs = [name for name in INPUT_NAMES if name in sample.columns and name not in (*prompts, *replies)]
    if is_named and reply in CHOSEN_NAMES and not prompts:  # the chosen half of preference pairs
        prompts = [name for name in sample.filled(CHAT_NAMES) if _ends_unanswered(sample, name)][:1]
        if not prompts and not sample.filled(inputs) and sample.holds_messages(replies[0]):
            return RecordFormat("messages", chat=reply)
    if not (replies and (prompts or sample.filled(inputs))):
        return None
    if len(replies) > 1:
        raise sample.input_error(f"{sample.listed(replies)} could each be the reply. Set data.completion_field to one.")
    if len(prompts) > 1 and not prompt:
        raise _several_prompts_error(sample, prompts)
    kind = "alpaca" if "instruction" in prompts or spec.format == "alpaca" else "prompt_completion"
    is_label = replies[0] in named_labels(sample.columns) and replies[0] not in REPLY_NAMES
    choice = RecordFormat(kind, prompt=(*prompts, *inputs), reply=replies[0], is_label=is_label)
    return choice if is_named else _if_most_is_used(sample, choice)


def _chat_field(sample: _Sample, is_pair: bool) -> str | None:
    named = [name for name in sample.filled(CHAT_NAMES) if _is_nested(sample.columns[name])]
    others = (name for name in sample.columns if name not in EXTRA_FIELDS and not is_pair)
    found = named or [name for name in others if sample.holds_messages(name)]
    if not found and any(map(is_glaive_chat, sample.columns.get("chat", ()))):
        return "chat"
    if len(found) > 1 and "messages" not in found:
        raise sample.input_error(
            f"{sample.listed(found)} each contain messages. {_PAIR_ADVICE} List any copy in data.ignore_fields."
        )
    return found[0] if found else None


def _is_nested(values: list[Any]) -> bool:
    return any(isinstance(one, list | dict) or (isinstance(one, str) and one[:1] in ("[", "{")) for one in values)


def _ends_unanswered(sample: _Sample, chat: str) -> bool:
    try:
        return all(messages_of(value)[-1]["role"] != "assistant" for value in sample.columns[chat])
    except (ValueError, IndexError):
        return False


def _if_most_is_used(sample: _Sample, choice: RecordFormat) -> RecordFormat:
    sizes, last = sample.prose_sizes(), choice.reply or choice.names[-1]
    unused = {
        name: size
        for name, size in sizes.items()
        if name not in choice.names and name not in EXTRA_FIELDS and not _repeats(sample, name, last)
    }
    used_size = sum(_text_size(value) for name in choice.names for value in sample.columns[name])
    if sum(unused.values()) > max(_MIN_SHARE * sum(sizes.values()), used_size):
        raise sample.input_error(
            f"most of the text is in {sample.listed(unused)}, which the {choice.format} format does not read. List it "
            "in data.prompt_field if it is part of the prompt, or in data.ignore_fields to skip it."
        )
    return choice


def _text_size(value: Any) -> int:
    return len(value) if isinstance(value, str) else _prose_size(value)
