"""Classification: tell that a file's answers are labels, and count which ones a model confuses."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from forerun.data.readers.questions import Question
from forerun.graders.exact import normalize_text
from forerun.graders.grader import Grade, choose_default_grader
from forerun.graders.statements import find_statements

_MAX_LABEL_CHARACTERS = 80
_MAX_NUMERIC_LABELS = 5  # as in a rating. More numbers than that are the results of problems
_MAX_CONFUSIONS = 10


def find_labels(questions: Sequence[Question]) -> list[str]:
    """Return the classes, or nothing if this is not classification.

    The answers are classes if their field is named like a label, or if a few short ones come again and again.
    """
    if any(len(question.answers) != 1 or question.choices for question in questions):
        return []
    examples = {question.answers[0]: question for question in questions}
    if any(len(answer) > _MAX_LABEL_CHARACTERS for answer in examples):
        return []
    if all(question.has_label for question in questions):
        return sorted(examples)
    if not 1 < len(examples) <= len(questions) / 2:
        return []
    graders = set(map(choose_default_grader, examples.values()))
    if graders == {"choice"} or (graders == {"math"} and len(examples) > _MAX_NUMERIC_LABELS):
        return []
    return sorted(examples)


def reject_other_labels(
    labels: Sequence[str], questions: Sequence[Question], replies: Sequence[str], grades: Sequence[Grade]
) -> list[Grade]:
    """A reply that is another label is wrong, although "1-2" and "3-4" have one value as formulas."""
    normalized_labels = set(map(normalize_text, labels))
    checked = []
    for question, reply, grade in zip(questions, replies, grades, strict=True):
        said = normalize_text(reply)
        is_other_label = said in normalized_labels and said != normalize_text(question.answers[0])
        checked.append(Grade(0.0, said) if is_other_label else grade)
    return checked


def count_confusions(labels: Sequence[str], mistakes: Sequence[tuple[str, str, str | None]]) -> list[dict[str, Any]]:
    """Each mistake is the right label, the reply and the answer that the grader read. The most frequent come first.

    `predicted` is a label, or None for every reply that is none of them.
    """
    by_normalized = {normalize_text(label): label for label in labels}

    def label_in(reply: str, answer: str | None) -> str | None:
        texts = [answer or "", *(statement.text for statement in find_statements(reply))]
        return next(filter(None, (by_normalized.get(normalize_text(text)) for text in texts)), None)

    counts = Counter(
        (by_normalized[normalize_text(expected)], label_in(reply, answer)) for expected, reply, answer in mistakes
    )
    return [
        {"expected": expected, "predicted": predicted, "count": count}
        for (expected, predicted), count in counts.most_common(_MAX_CONFUSIONS)
    ]
