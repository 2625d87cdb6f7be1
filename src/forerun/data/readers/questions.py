"""Read questions and their answers from JSON, CSV, Parquet or Arrow.

A record's answer and options are set aside, and the record formats of training data make the prompt from the rest.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from forerun.core.errors import InputError
from forerun.data.chat.messages import Message, is_blank, is_message_list, parse_nested
from forerun.data.readers.choices import (
    LETTERS,
    Choices,
    find_choice_fields,
    find_right_options,
    parse_choices,
    split_answer,
)
from forerun.data.readers.file_types import RECORD_KINDS, format_of
from forerun.data.readers.files import read_rows
from forerun.data.readers.format_detection import chat_marker, choose_fields
from forerun.data.readers.message_rows import joined_conversations, message_columns
from forerun.data.readers.record_formats import FieldUsage, RecordReader
from forerun.data.readers.records import (
    CHAT_NAMES,
    CHOSEN_NAMES,
    EXTRA_FIELDS,
    INPUT_NAMES,
    PROMPT_NAMES,
    REPLY_NAMES,
    SAMPLED_RECORDS,
    BrokenRecord,
    Row,
    folded,
)
from forerun.data.readers.sources import SourceFile
from forerun.job.data_spec import DataSpec

MAX_QUESTIONS = 1_000_000

# In order of preference: a final answer, a whole reply, and a class.
_ANSWER_NAMES = (
    *("final_answer", "answer", "answers", "answerkey", "answer_key", "correct_answer", "expected_answer"),
    *("ground_truth", "reward_model", "gold", "correct", "correct_option", "answer_index", "answer_idx", "expected"),
    *REPLY_NAMES,
    *CHOSEN_NAMES,
    "label",
)
# The keys under which SQuAD, TriviaQA and verl nest their answers.
_NESTED_ANSWER_KEYS = ("text", "value", "aliases", "ground_truth")
_UNANSWERABLE = ("unanswerable", "no answer")  # SQuAD 2.0 has questions that its passages do not answer
_SOLUTION_NAMES = (
    *("explanation", "rationale", "long_answer", "cot_content", "extra_info"),
    *(name for name, role in EXTRA_FIELDS.items() if role in ("reasoning", "weight", "preference")),
)
_OTHER_PROMPT_NAMES = ("question_stem", "question_text", "goal", "ctx", "sentence", "text")
_PASSAGE_NAMES = ("passage", "article", "story", "paragraph", "body")
_REPLY_FIELD = "answer"
_WITH_COMMA = re.compile(r"[-+]?(\d+|\d{1,3}([.\s]\d{3})+),\d+\s?%?")
_WITH_THOUSANDS_POINTS = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+")
_SPREADSHEET_ERROR = re.compile(r"#(N/A|DIV/0!|REF!|VALUE!|NUM!|NAME\?)")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class Question:
    messages: list[Message]  # the prompt, with its options
    answers: tuple[str, ...]  # any of them is right. With options, the right ones' letters, as "A, C"
    choices: Sequence[str] = ()
    tools: Any = None
    decimal_comma: bool = False
    is_conversation: bool = False  # the file has the prompt as messages, and not as a string
    record: Mapping[str, Any] = field(default_factory=dict)

    @property
    def text(self) -> str:
        return str(self.messages[-1]["content"])


class _Fields(NamedTuple):
    """The fields with a role of their own in a file of questions, by normalized name."""

    answer: str | None
    choices: list[str]
    prompt: list[str]  # empty if the record formats detect it
    hidden: set[str]  # from the record formats, and so from the model


class _Parsed(NamedTuple):
    row: Row
    question: Question  # without its options
    choices: Choices | None
    answer: Any  # as the file has it


class _BrokenRows:
    def __init__(self, path: Path, skips: bool) -> None:
        self.problems: list[str] = []
        self._path = path
        self._skips = skips

    def add(self, problem: str, fix: str) -> None:
        if not self._skips:
            raise InputError(f"{self._path}, {problem}. {fix}, or set data.skip_broken = true to skip such records.")
        self.problems.append(problem)


def read_questions(
    path: Path,
    spec: DataSpec,
    *,
    needs_answers: bool = True,
    shares_spec: bool = False,
    notify: Callable[[str], None] = lambda _: None,
) -> list[Question]:
    """With `shares_spec`, the fields that `spec` names may be those of other files."""
    if not path.is_file():
        advice = " Name the file in it that holds the questions." if path.is_dir() else ""
        raise InputError(f"--questions {path} is not a file.{advice}")
    if spec.format in ("text", "preference"):
        if not shares_spec:
            raise InputError(f'data.format = "{spec.format}" is not a format of questions. Leave it out.')
        spec = spec.model_copy(update={"format": None})
    broken = _BrokenRows(path, spec.skip_broken)
    rows = _join_message_rows(path, list(_read_records(path, spec, broken)), spec, broken)
    parsed = []
    if rows:
        reader = _QuestionReader(path, rows[:SAMPLED_RECORDS], spec, needs_answers, shares_spec)
        for row in rows:
            result = reader.read(row)
            if isinstance(result, BrokenRecord):
                broken.add(result.problem, result.fix)
            else:
                parsed.append(result)
        if parsed:
            notify(reader.describe_fields())
    questions = list(_add_options(path, parsed, broken))
    if broken.problems:
        notify(f"Skipped {len(broken.problems):,} broken record(s) of {path}. The first is {broken.problems[0]}.")
    if not questions:
        raise InputError(f"{path} contains no questions.")
    return _mark_decimal_commas(questions) if format_of(path.name).kind in ("csv", "tsv") else questions


def _read_records(path: Path, spec: DataSpec, broken: _BrokenRows) -> Iterator[Row]:
    file = SourceFile(path.name, str(path), path.stat().st_size)
    kind = format_of(path.name).kind
    if kind == "foreign":
        raise InputError(f"{path} is not JSON, CSV or Parquet. Save the questions in one of those formats.")
    for count, row in enumerate(read_rows(file, spec, kind if kind in RECORD_KINDS and kind != "jsonl" else "json")):
        if count == MAX_QUESTIONS:
            raise InputError(f"{path} has over {MAX_QUESTIONS:,} questions. Split it.")
        if isinstance(row, BrokenRecord):
            broken.add(row.problem, row.fix)
        elif is_message_list(row.value):
            yield row._replace(value={"messages": row.value})
        elif isinstance(row.value, dict):
            yield row
        else:
            broken.add(f'{row.place}: expected an object with a "question" and an "answer"', "Fix the line")


def _join_message_rows(path: Path, rows: list[Row], spec: DataSpec, broken: _BrokenRows) -> list[Row]:
    """If each row is one message, return a record for each conversation."""
    sample = [row.value for row in rows[:SAMPLED_RECORDS]]
    columns = message_columns(sample, spec, str(path)) if sample and not spec.prompt_field else None
    if columns is None:
        return rows
    conversations = []
    for row in joined_conversations(rows, columns, set(map(folded, spec.ignore_fields))):
        if isinstance(row, BrokenRecord):
            broken.add(row.problem, row.fix)
        else:
            conversations.append(row)
    return conversations


class _QuestionReader:
    def __init__(self, path: Path, sample: list[Row], spec: DataSpec, needs_answers: bool, shares_spec: bool) -> None:
        self._needs_answers = needs_answers
        self._path = path
        self._spelled = {folded(name): name for row in sample for name in row.value}
        self._place = f"{path}, {sample[0].place}"
        self._fields = self._choose_fields(sample, spec, shares_spec)
        self._usage = FieldUsage()
        unset = dict.fromkeys(("completion_field", "rejected_field", "text_field"))
        prompt_spec = spec.model_copy(update=unset | {"prompt_field": self._fields.prompt})
        choice = choose_fields([self._prompt_record(row.value) for row in sample], prompt_spec, self._place)
        if choice.format in ("text", "preference"):
            raise self._missing("question", "prompt_field")
        self._reads_replies = _REPLY_FIELD not in choice.names
        self._reader = RecordReader(choice, prompt_spec, self._usage)

    def _missing(self, role: str, key: str) -> InputError:
        listed = ", ".join(repr(name[:40]) for name in list(self._spelled.values())[:12]) or "none"
        return InputError(f"{self._place}: no {role} among the fields {listed}. Name its field in data.{key}.")

    def _choose_fields(self, sample: list[Row], spec: DataSpec, shares_spec: bool) -> _Fields:
        ignored = set(map(folded, spec.ignore_fields))
        cells = [(folded(name), value) for row in sample for name, value in row.value.items()]
        filled = {name for name, value in cells if not is_blank(value)} - ignored
        prompt = self._named_fields("prompt_field", spec.prompt_field, shares_spec)
        named_answer = self._named_fields("completion_field", [spec.completion_field or ""], shares_spec)
        others = set(self._spelled) - ignored - {*prompt, *named_answer}
        choices = find_choice_fields(others)
        others -= set(choices)
        candidates = [name for name in _ANSWER_NAMES if name in others]
        conversations = {name for name, value in cells if is_message_list(parse_nested(value)) or chat_marker(value)}
        conversations = (conversations | set(CHAT_NAMES)) & filled
        if conversations:  # a conversation's `label` says whether its reply is good
            candidates = [name for name in candidates if name != "label"]
        answer = next(iter(named_answer or [name for name in candidates if name in filled] or candidates), None)
        if not (prompt or conversations or filled.intersection(others, PROMPT_NAMES + INPUT_NAMES)):
            prompt = [name for name in _OTHER_PROMPT_NAMES if name in others & filled][:1]
            if not prompt:
                raise self._missing("question", "prompt_field")
        if answer is None and self._needs_answers and not conversations:
            raise self._missing("answer", "completion_field")
        passages = [name for name in _PASSAGE_NAMES if name in others & filled and name not in INPUT_NAMES]
        if passages and not (spec.prompt_field or conversations):
            prompt = [*(prompt or [name for name in PROMPT_NAMES if name in others & filled]), *passages]
        hidden = {*candidates, *named_answer, *choices, *_SOLUTION_NAMES} - set(prompt)
        return _Fields(answer, choices, prompt, hidden)

    def _named_fields(self, key: str, names: list[str], shares_spec: bool) -> list[str]:
        missing = [name for name in names if name and folded(name) not in self._spelled]
        if missing and not shares_spec:
            raise self._missing(f"field {missing[0]!r}", key)
        return [] if missing else [folded(name) for name in names if name]

    def _prompt_record(self, record: dict[str, Any]) -> dict[str, Any]:
        """The record as one of training data, with a reply that stands in for the answer."""
        shown = {name: value for name, value in record.items() if folded(name) not in self._fields.hidden}
        for name, value in shown.items():
            is_paragraphs = isinstance(value, list) and all(isinstance(one, str) for one in value)
            if is_paragraphs and folded(name) in (*INPUT_NAMES, *self._fields.prompt):
                shown[name] = "\n\n".join(value)
        return shown | {_REPLY_FIELD: "?"}

    def read(self, row: Row) -> _Parsed | BrokenRecord:
        document = self._reader.read(row._replace(value=self._prompt_record(row.value)))
        if isinstance(document, BrokenRecord):
            return document
        try:
            return self._parse(row, json.loads(document.utf8) if document.is_chat else {"messages": []})
        except UnicodeError:
            return BrokenRecord(f"{row.place}: the record is not UTF-8 text", "Set data.encoding", row.number)
        except ValueError as error:
            return BrokenRecord(f"{row.place}: {error}", "Fix the record", row.number)

    def _parse(self, row: Row, conversation: dict[str, Any]) -> _Parsed:
        cells = {folded(name): value for name, value in row.value.items()}
        messages = [{key: one[key] for key in one if key != "weight"} for one in conversation["messages"]]
        reply = messages.pop()["content"] if messages and messages[-1]["role"] == "assistant" else None
        if not messages or messages[-1]["role"] not in ("user", "tool") or is_blank(messages[-1]["content"]):
            raise ValueError("no question")
        answer = cells.get(self._fields.answer or "", reply if self._reads_replies else None)
        answers = _parse_answers(answer)
        if self._needs_answers and not answers:
            raise ValueError("no answer")
        if any(map(_SPREADSHEET_ERROR.fullmatch, answers)):
            raise ValueError(f"the answer is a spreadsheet's error, {answers[0]}")
        choices = parse_choices({name: cells.get(name) for name in self._fields.choices})
        "".join([*answers, *(choices.texts if choices else ())]).encode()  # fails on bytes that were not decoded
        is_conversation = self._reads_replies or any(map(is_message_list, row.value.values()))
        question = Question(
            messages, answers, tools=conversation.get("tools"), is_conversation=is_conversation, record=row.value
        )
        return _Parsed(row, question, choices, answer)

    def describe_fields(self) -> str:
        used = {*map(folded, self._usage.used), *self._fields.choices} - {_REPLY_FIELD}
        shown = ", ".join(repr(spelled[:40]) for name, spelled in self._spelled.items() if name in used)
        answer = repr(self._spelled[self._fields.answer][:40]) if self._fields.answer else "the last reply"
        unused = [name[:40] for key, name in self._spelled.items() if key not in used and key != self._fields.answer]
        described = f"{self._path}: the prompt is made of {shown}"
        if self._fields.answer or self._needs_answers:
            described += f", and the answer is {answer}"
        return (
            f"{described}. Not shown to the model: {', '.join(map(repr, unused[:12]))}." if unused else f"{described}."
        )


def _parse_answers(value: Any) -> tuple[str, ...]:
    """Return the accepted answers. A list holds alternatives, but a string that looks like one is an answer."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[{", "['", '["')):
        parsed = parse_nested(value)
        is_nested = isinstance(parsed, dict) and not parsed.keys().isdisjoint(_NESTED_ANSWER_KEYS)
        value = parsed if is_nested or isinstance(parsed, list) else value
    if is_message_list(value):
        value = value[-1].get("content") or value[-1].get("value")
    if isinstance(value, dict):
        if value.get("text") == []:
            return _UNANSWERABLE
        value = [value.get(key) for key in _NESTED_ANSWER_KEYS]
    elif isinstance(value, list) and len(value) > 1 and all(isinstance(one, int | float) for one in value):
        value = json.dumps(value)
    if isinstance(value, list):
        return tuple(dict.fromkeys(answer for one in value for answer in _parse_answers(one)))
    text = value.decode() if isinstance(value, bytes) else str(value)
    return () if is_blank(value) or value != value else (text.strip(),)  # pandas writes NaN for an empty cell


def _named_options(parsed: _Parsed) -> list[int | str]:
    """With options, a list holds all the right ones."""
    if parsed.choices is None:
        return []
    if isinstance(parsed.answer, int):
        return [parsed.answer]
    is_list = isinstance(parse_nested(parsed.answer), list)
    answers = parsed.question.answers if is_list else parsed.question.answers[:1]
    return [part for answer in answers for part in split_answer(parsed.choices, answer)]


def _add_options(path: Path, parsed: list[_Parsed], broken: _BrokenRows) -> Iterator[Question]:
    """List the options under each question that has some, and replace its answer by the right one's letter."""
    named = list(map(_named_options, parsed))
    choices_of_answers = [one.choices for one, own in zip(parsed, named, strict=True) for _ in own if one.choices]
    try:
        positions = iter(find_right_options(choices_of_answers, [answer for own in named for answer in own]))
    except ValueError as error:
        raise InputError(f"{path}: {error}. Give the answers as letters, with A for the first option.") from None
    for (row, question, choices, _), answers in zip(parsed, named, strict=True):
        if choices is None:
            yield question
            continue
        right = [next(positions) for _ in answers]
        if None in right:
            problem = f"{row.place}: the answer {str(answers[right.index(None)])!r:.40} is not one of the options"
            broken.add(problem, "Give its letter, as for every other question")
            continue
        options = "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, choices.texts, strict=False))
        asked = question.messages[-1] | {"content": f"{question.text}\n{options}"}
        letters = (", ".join(letter for at, letter in enumerate(LETTERS) if at in right),) if right else ()
        yield replace(question, messages=[*question.messages[:-1], asked], answers=letters, choices=choices.texts)


def _without_thousands_points(answer: str) -> str:
    return answer.replace(".", "") if _WITH_THOUSANDS_POINTS.fullmatch(answer) else answer


def _mark_decimal_commas(questions: list[Question]) -> list[Question]:
    """A spreadsheet formats all its numbers alike, so one "1,5" shows what "1,250" and "12.000" mean."""
    with_comma = {answer for question in questions for answer in question.answers if _WITH_COMMA.fullmatch(answer)}
    if all(map(_MAYBE_THOUSANDS.fullmatch, with_comma)):
        return questions
    marked = []
    for question in questions:
        answers = tuple(map(_without_thousands_points, question.answers))
        marked.append(replace(question, answers=answers, decimal_comma=not with_comma.isdisjoint(answers)))
    return marked
