"""Find the one answer that a response ends on, and compare it with the right one.

A response has a single final answer, whatever the right one is, so listing many candidates gains nothing.
"""

import re
from fractions import Fraction
from typing import NamedTuple

_DECIMAL = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_NUMBER = re.compile(rf"(?:(?<![\w)])-\$?)?(?:{_DECIMAL})(?:[eE][-+]?\d{{1,3}}(?!\d)|/\d+(?!\.?\d))?")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)(?:</answer>|\Z)", re.S)
_LABELLED = (
    # GSM8K's mark. Followed by words and then more lines, it is a Markdown heading.
    re.compile(rf"#### *((?:{_NUMBER.pattern})(?= *$)|[^#\n][^\n]*\Z)", re.M),
    re.compile(r"\banswer(?: is)?\**:[\s*]*([^\n]*)", re.I),
    re.compile(r"\banswer is\s+([^\n]*?)(?=[.!](?:\s|$)|$)", re.I | re.M),
)


class FinalAnswer(NamedTuple):
    text: str
    boxed: bool = False


def marked_answer(response: str) -> FinalAnswer | None:
    r"""Return the last answer under the strongest mark: <answer>, \boxed{}, "####", "Answer:" or "answer is"."""
    tagged = _TAGGED.findall(response)
    text = (tagged[-1] if tagged else response).strip()
    if "\\boxed{" in text:
        return FinalAnswer(_until_closing_brace(text.rpartition("\\boxed{")[2]), boxed=True)
    for pattern in _LABELLED:
        if found := pattern.findall(text):
            return FinalAnswer(found[-1])
    return FinalAnswer(text) if tagged else None


def matches_exactly(response: str, right: str) -> bool:
    """Compare numbers by value, and other text without regard to letter case, spacing or the marks around it."""
    marked = marked_answer(response)
    if (number := _as_number(right)) is None:
        return _plain(right) in (_plain(marked.text if marked else last_line(response)), _plain(response))
    if marked and marked.boxed:  # \boxed{\sqrt{5}} is not 5
        return _as_number(re.sub(r"\\text\{[^{}\d]*\}", "", marked.text.rpartition("=")[2])) == number
    numbers = _NUMBER.findall(_without_latex(marked.text if marked else response))
    return bool(numbers) and _as_number(numbers[-1]) == number


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def _until_closing_brace(text: str) -> str:
    """A box that was cut off is empty."""
    depth = 1
    for place, character in enumerate(text):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if depth == 0:
            return text[:place]
    return ""


def _as_number(text: str) -> Fraction | None:
    text = _plain(text).removesuffix("%").strip()
    try:
        return Fraction(re.sub(r"[,$]", "", text)) if _NUMBER.fullmatch(text) else None
    except (ValueError, ZeroDivisionError):
        return None


def _without_latex(text: str) -> str:
    text = re.sub(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2", text)
    text = re.sub(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}", r"\1", text)
    return re.sub(r"\\(?=[$%])|\\[,!()]", "", text).replace("{,}", ",").replace("\N{MINUS SIGN}", "-")


def _plain(text: str) -> str:
    text = " ".join(_without_latex(text).casefold().split())
    bare = text.lstrip("*`\"'$ ").rstrip("*`\"'$ .!")
    return re.sub(r"^\((\w)\)$", r"\1", bare) or text  # (B) is the choice B
