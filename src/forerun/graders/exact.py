"""The `exact` grader: words are compared without case, punctuation or a leading article."""

import re
import unicodedata

from forerun.data.readers.questions import Question
from forerun.graders.statements import find_bold, find_latex_text, find_statements, split_sentences, unwrap_latex_text

_ARTICLES = ("a", "an", "the")
_TRUTH_WORDS = {"yes": "yes", "true": "yes", "no": "no", "false": "no"}
# As in "Yes, because ..." and "So it is false.", but not in "No one knows".
_OPENING_VERDICT = re.compile(r"\W*(yes\b|(?:no|true|false)(?= *(?:[^\w ]|$|because)))", re.IGNORECASE)
_CLOSING_VERDICT = re.compile(r"(?<!not )\b(yes|no|true|false)\W*$", re.IGNORECASE)
_JOINING_PUNCTUATION = re.compile(r"(?<=[^\W\d])[.'\u2019](?=[^\W\d])|(?<=\d),(?=\d{3}\b)")  # "U.S.", "1,000"
_SIGNIFICANT_PUNCTUATION = re.compile(r"(?<!\w)-(?=\d)|(?<=\d)\.(?=\d)|[#/]")
_COUNT_OF_THINGS = re.compile(r"(-?[\d.]+)(?: (?!hundred|thousand|[mb]illion|trillion)[^\W\d]+){1,2}")


class ExactAnswers:
    def expected(self, question: Question) -> list[str]:
        answers = []
        for answer in question.answers:
            statements = find_statements(answer)
            answers.append(normalize_text(statements[0].text if statements else answer))
        return answers

    def extract(self, question: Question, reply: str) -> str | None:
        statements = find_statements(reply)
        if not statements:
            return None
        text, kind = statements[0]
        expected = self.expected(question)
        if expected and all(answer in _TRUTH_WORDS for answer in expected):
            return _find_verdict(unwrap_latex_text(text))
        whole = normalize_text(text)
        if kind == "boxed" or whole in expected:
            return whole
        last_line = text.rpartition("\n")[2]
        emphasized = find_bold(last_line) or find_latex_text(last_line)
        return normalize_text(emphasized[0] if len(emphasized) == 1 else last_line)

    def is_equal(self, expected: str, answer: str) -> bool:
        count = _COUNT_OF_THINGS.fullmatch(expected)  # "12" is right for "12 apples"
        if count and answer == count[1]:
            return True
        return _TRUTH_WORDS.get(expected, expected) == _TRUTH_WORDS.get(answer, answer)


def normalize_text(text: str) -> str:
    folded = unicodedata.normalize("NFKC", unwrap_latex_text(text)).replace("\u2212", "-").casefold()
    folded = _JOINING_PUNCTUATION.sub("", folded)
    kept = {found.start() for found in _SIGNIFICANT_PUNCTUATION.finditer(folded)}
    characters = (" " if _is_punctuation(one) and index not in kept else one for index, one in enumerate(folded))
    words = "".join(characters).split()
    if len(words) > 1 and words[0] in _ARTICLES:
        del words[0]
    return " ".join(words) or text.strip()


def _is_punctuation(character: str) -> bool:
    return unicodedata.category(character).startswith(("P", "Sc")) or character == "`"


def _find_verdict(text: str) -> str | None:
    sentences = split_sentences(text) or [text]
    verdict = (
        _OPENING_VERDICT.match(sentences[0])
        or _OPENING_VERDICT.match(sentences[-1])
        or _CLOSING_VERDICT.search(sentences[-1])
    )
    return _TRUTH_WORDS[verdict[1].casefold()] if verdict else None
