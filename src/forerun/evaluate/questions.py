"""Question-answering accuracy: direct, step by step, and by majority vote over samples (arXiv 2203.11171)."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from forerun.data.chat.reasoning import THINK, THINK_TAGS
from forerun.data.chat.tokenization import ChatTokenizer
from forerun.data.readers.questions import Question
from forerun.data.typed_tokens import TypedTokens
from forerun.graders import Grade, Grader
from forerun.inference.language_model import LanguageModel
from forerun.model.generation import Sampling
from forerun.runs.listener import Listener

_STEP_BY_STEP = "Let's think step by step.\n"  # arXiv 2205.11916
_NEXT_QUESTION = "\nQuestion:"
_PLAIN_TURNS = {"user": "Question: {}\n", "assistant": "Answer: {}\n\n"}
_PROBED_QUESTIONS, _PROBED_TOKENS = 8, 8
_SHOWN_QUESTIONS = 5


class _Prompter:
    def __init__(self, model: LanguageModel, listener: Listener) -> None:
        self._model, self._listener = model, listener
        self._chat = ChatTokenizer(model.tokenizer) if model.tokenizer.chat_template else None
        self._typed_tokens = TypedTokens(model.tokenizer)
        prompt = self._chat.prompt_text([{"role": "user", "content": "Hello"}]) if self._chat else ""
        self._syntax = self._chat.reasoning_syntax if self._chat else THINK_TAGS
        self._think_prefix = prompt.removeprefix(self._syntax.without_opening(prompt))  # if the template opens it

    def replies(self, stage: str, questions: Sequence[Question], prefill: str, sampling: Sampling) -> list[str]:
        """Generate a reply to each question, prefilled with `prefill`."""
        prompts = [self._prompt(question, prefill) for question in questions]
        texts = self._model.continuations(prompts, sampling, lambda n: self._listener.stage(stage, n, len(prompts)))
        replies = (self._think_prefix + prefill + text.partition(_NEXT_QUESTION)[0] for text in texts)
        return list(map(self._syntax.with_think_tags, replies))

    def count_too_long(self, questions: Sequence[Question]) -> int:
        return sum(len(self._prompt(question, "")) > self._model.decoder.shape.context for question in questions)

    def _prompt(self, question: Question, prefill: str) -> list[int]:
        if self._chat:
            return self._chat.prompt_ids(question.messages, prefill, question.tools)
        turns = "".join(_PLAIN_TURNS.get(one["role"], "{}\n\n").format(one["content"]) for one in question.messages)
        text = f"{turns}Answer: {prefill}" if prefill else f"{turns}Answer:"
        return [self._model.tokenizer.opening_id, *self._typed_tokens.encode_documents([text])[0].tolist()]

    def prefills(self, questions: Sequence[Question]) -> dict[str, str]:
        """A reasoning model gets empty reasoning for "direct". Any other gets a cue for "step_by_step"."""
        if self._think_prefix:
            return {"direct": self._syntax.empty_ending, "step_by_step": ""}
        if self._syntax.answer_start:
            return {"direct": self._syntax.answer_start, "step_by_step": ""}
        probes = self.replies("Probing reasoning", questions[:_PROBED_QUESTIONS], "", Sampling(_PROBED_TOKENS, 0))
        if 2 * sum(reply.lstrip().startswith(THINK) for reply in probes) > len(probes):
            gap = "\n" if self._syntax == THINK_TAGS else ""
            return {"direct": self._syntax.wrapped("") + gap, "step_by_step": ""}
        return {"direct": "", "step_by_step": _STEP_BY_STEP}


def _mean_score(grades: list[Grade]) -> float | None:
    scores = [grade.score for grade in grades if grade.score is not None]
    return fmean(scores) if scores else None


def score_questions(
    model: LanguageModel,
    questions: Sequence[Question],
    grader: Grader,
    samples: int,
    sampling: Sampling,
    listener: Listener,
) -> dict[str, Any]:
    def grade(asked: Sequence[Question], texts: list[str]) -> list[Grade]:
        texts = [text.removeprefix(_STEP_BY_STEP) for text in texts]
        ids = None if grader.is_built_in else [one.tolist() for one in model.tokenizer.encode_documents(texts)]
        listener.stage("Grading")
        return grader.grade(asked, texts, ids)

    prompter = _Prompter(model, listener)
    too_long = prompter.count_too_long(questions)
    if too_long:
        listener.say(
            f"{too_long:,} of {len(questions):,} questions are longer than the model's context of "
            f"{model.decoder.shape.context:,} tokens, so it sees only their ends."
        )
    prefills = prompter.prefills(questions)
    replies: dict[str, list[str]] = {}
    grades: dict[str, list[Grade]] = {}
    for method, prefill in prefills.items():
        stage = f"Asking: {method.replace('_', ' ')}"
        replies[method] = prompter.replies(stage, questions, prefill, replace(sampling, temperature=0))
        grades[method] = grade(questions, replies[method])
    if samples:
        repeated = [question for question in questions for _ in range(samples)]
        sampled = grade(
            repeated, prompter.replies("Asking: majority vote", repeated, prefills["step_by_step"], sampling)
        )
        grades["majority_vote"] = [
            grader.vote(question, sampled[index * samples : (index + 1) * samples])
            for index, question in enumerate(questions)
        ]
    if grader.abandoned_count:
        listener.say(f"{grader.abandoned_count:,} answer(s) took too long to compare, and count as wrong.")
    return {
        "questions": len(questions),
        "samples": samples,
        "graders": dict(Counter(map(grader.name_for, questions))),
        "accuracy": {method: _mean_score(found) for method, found in grades.items()},
        "unanswered": {
            method: sum((one.answer if grader.is_built_in else one.score) is None for one in found)
            for method, found in grades.items()
        },
        "openings": prefills,
        "examples": [
            {"question": question.text, "answer": next(iter(question.answers), None)}
            | {method: texts[index] for method, texts in replies.items()}
            for index, question in enumerate(questions[:_SHOWN_QUESTIONS])
        ],
    }
