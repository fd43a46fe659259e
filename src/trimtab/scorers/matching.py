"""Compare a final answer with the right one: as text, as a number, or as an expression.

Where there is doubt the answer is wrong, since training finds any wrong answer that earns a reward.
"""

import logging
import re
import unicodedata
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from trimtab.scorers.final_answer import FinalAnswer
from trimtab.worker import Fault, shared_worker

log = logging.getLogger(__name__)

SECONDS_AN_ANSWER = 10  # for math-verify

# Other spellings, each with the one that is compared. math-verify misreads these, or cannot read them.
_SPELLINGS = (
    ("[\uff01-\uff5e]", lambda fullwidth: unicodedata.normalize("NFKC", fullwidth[0])),
    (r"\\?\$|[€£¥₹]|\^ ?\{? ?\\circ(?: ?\})?|°|\\degree", ""),
    (r"\\! ?|\\[()]|\\(?:left|right|displaystyle)(?![a-z])", ""),
    (r"(?<!\\)\\[,;: ]|\\q?quad|~", " "),
    (r"\\(?:text(?:bf|rm|it)|math(?:rm|bf)|mbox)", r"\\text"),
    (r"\\text\{([^A-Za-z{}]*)\}", r"\1"),
    (r"\\text\{ ?(-?\d[\d,.]*)( [^{}]*)\}", r"\1\\text{\2}"),
    (r"\{,\}", ","),
    (r"\s+", " "),
    ("[\N{MINUS SIGN}\N{EN DASH}]", "-"),
    (r"\\?%|(?:\\text\{ ?)?\bpercent\b\}?", "%"),
    (r"\*\*", "^"),
    ("²", "^2"),
    ("³", "^3"),
    ("[¼½¾]", lambda found: " " + unicodedata.normalize("NFKC", found[0]).replace("\N{FRACTION SLASH}", "/")),
    (r"√ ?(\d+|[a-z]|\([^()]*\))", r"\\sqrt{\1}"),
    (r"π|(?<![\\A-Za-z])pi(?![a-z])", r"\\pi "),
    (r"(?<![\\A-Za-z])(sin|cos|tan|log|ln)(?![a-z])", r"\\\1"),
    ("∞", r"\\infty "),
    ("±", r"\\pm "),
    ("≤", r"\\le "),
    ("≥", r"\\ge "),
    ("≈", r"\\approx "),
    (r"(?<=\d) ?(?:\\times|\\cdot|[\N{MULTIPLICATION SIGN}x*]) ?10\^\{?(-?\d+)\}?(?= ?$| ?\\text)", r"e\1"),
    (r"(?<![\d.])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (r"\\[dt]frac", r"\\frac"),
    (r"\\frac ?(?:(\d)|\{(\d+)\}) ?(?:(\d)|\{(\d+)\})", r"\\frac{\1\2}{\3\4}"),
    (r"\\sqrt ?(\d)", r"\\sqrt{\1}"),
)
_DECIMAL = re.compile(r"[-+]?(?:(?:[1-9]\d{0,2}(?:[, ]\d{3})+|\d+)(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,3})?")
_FRACTION = re.compile(r"(-?) ?(?:(\d*) ?\\frac\{(-?\d+)\}\{(\d+)\}|(\d+) ?/ ?(\d+))")
# A closing \text{ cm}^2, 5cm or "5 apples".
_UNIT = re.compile(
    r"(?<=[^\s,=+-]) ?(?:\\text\{((?: [A-Za-z]|[A-Za-z]{2}|[mgsL]\})[A-Za-z ./]*)(?:\}|(?<=\}))"
    r"|(?<=\d)([cmk]m|[mk]g|m[lL]|ft|lb|oz|hr|st|nd|rd|th)|(?<=\d) ((?:[a-z]{3,} ?)+))(?:\^\{?[23]\}?)?$"
)
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_NOT_UNITS = re.compile(r"\b(?:squared|cubed|factorial|halves|thirds?|fourths?|fifths?|tenths?|half|or .+)\b")
_ARITHMETIC = re.compile(r"[\d})] ?(?:[-+*(×÷·]|\\times|\\cdot|\\div)")  # noqa: RUF001
# A right answer with a word in it is text. To math-verify, "listen" is a product that equals "silent".
_WORD = re.compile(r"(?<![\\A-Za-z])(?!sqrt|[pbv]?matrix|array|cases|and)[A-Za-z]{3}")
_BASE = re.compile(r"(?<=\d)_\{?(\d+)")


class Quantity(NamedTuple):
    """An expression in the usual spelling, apart from its unit."""

    value: str
    unit: str

    @classmethod
    def of(cls, expression: str) -> "Quantity":
        value, unit = _respelled(expression).removesuffix("."), ""
        if (found := _UNIT.search(value)) and not _NOT_UNITS.search(found[0]):
            value, unit = value[: found.start()].strip(), re.sub(r"[.}]", "", found[found.lastindex or 0]).lower()
        words = unit.split()
        if words and words[0] in _SCALES and (number := as_number(value)) is not None:
            value = str(number * _SCALES[words.pop(0)])
        if value.endswith("%"):
            return cls(value[:-1].strip(), "%")
        return cls(value, words[-1].removesuffix("s") if words else "")


def matches(given: FinalAnswer, right: FinalAnswer, prompt: str, as_math: bool) -> bool:
    """Without `as_math`, only numbers can be equal in different forms."""
    first_sentence = re.split(r"(?:(?<=\D[.!])|(?<=^\([A-J]\)))\s", given.text)[0] if given.is_marked else given.text
    if is_same_text(given.text, right.text) or is_same_text(first_sentence, right.text):
        return True
    ours, theirs = Quantity.of(given.expression), Quantity.of(right.expression)
    if not (ours.value and theirs.value and _units_agree(ours.unit, theirs.unit)):
        return False
    if (wanted := as_number(theirs.value)) is not None:
        ours = ours._replace(value=_result(ours.value))
    if _squeezed(ours.value) == _squeezed(theirs.value):
        return True
    if _WORD.search(theirs.value) or _is_undone(ours.value, prompt, wants_number=wanted is not None):
        return False
    if wanted is not None and (number := as_number(ours.value)) is not None:
        if number == wanted or number * _scale(ours, theirs) == wanted * _scale(theirs, ours):
            return True
        if bool(_FRACTION.fullmatch(ours.value)) == bool(_FRACTION.fullmatch(theirs.value)):
            return False  # only a fraction beside a decimal may have been rounded
    return as_math and _are_equivalent(ours.value, theirs.value)


def as_number(text: str) -> Fraction | None:
    """Read a decimal, a fraction or a mixed number."""
    try:
        if found := _FRACTION.fullmatch(text):
            sign, whole, *terms = found.groups()
            above, below = map(int, filter(None, terms))
            return (-1 if sign else 1) * (int(whole or 0) + Fraction(above, below))
        return Fraction(re.sub("[, ]", "", text)) if _DECIMAL.fullmatch(text) else None
    except (ValueError, ZeroDivisionError):  # Python refuses to read thousands of digits
        return None


def _result(expression: str) -> str:
    """Return the last side of an equation. "x = 6 or x = 7" has no one result."""
    _, *sides = re.split(r"(?<![<>!])=|\\approx", expression)
    is_list = any(re.search(r"[,;]|\b(?:or|and)\b", re.sub(r"\d,\d{3}|\(.*?\)", "", side)) for side in sides[:-1])
    return sides[-1].strip() if sides and not is_list else expression


def _is_undone(expression: str, prompt: str, wants_number: bool) -> bool:
    """The question equals its answer, so "7 + 5" would otherwise earn 1 for "What is 7 + 5?"."""
    if _DECIMAL.fullmatch(expression):
        return False
    is_arithmetic = wants_number and bool(_ARITHMETIC.search(expression))
    return is_arithmetic or _squeezed(expression) in _squeezed(_respelled(prompt))


def _respelled(text: str) -> str:
    for spelling, usual in _SPELLINGS:
        text = re.sub(spelling, usual, text)
    return text.strip()


def _squeezed(expression: str) -> str:
    """Remove spaces, except between two numbers."""
    return re.sub(r"(?<!\d) | (?!\d)", "", expression)


def _scale(quantity: Quantity, other: Quantity) -> Fraction:
    """Beside a plain number, 25% is also 0.25."""
    return Fraction(1, 100 if quantity.unit == "%" != other.unit else 1)


def _units_agree(first: str, second: str) -> bool:
    """A unit may be left out, or abbreviated as "ft" is for "feet"."""
    short, long = sorted((first, second), key=len)
    return short in ("", long) or (len(long) > 2 and bool(re.match(".*".join(map(re.escape, short)), long)))


def is_same_text(given: str, right: str) -> bool:
    """Letter case, spacing, quotes, emphasis and a full stop do not count."""

    def plain(text: str) -> str:
        text = re.sub(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}", r"\1", text)
        text = " ".join(re.sub(r"\\(?=[$%])|\\[()]", "", text).casefold().split())
        bare = text.lstrip("*`\"'$ ").rstrip("*`\"'$ .")
        bare = re.sub(r"(?<=[a-z]{2})!+$", "", bare)  # 5! is not 5
        return re.sub(r"^\((\w)\)$", r"\1", bare) or text  # (B) is the choice B

    return plain(given) == plain(right)


@lru_cache(maxsize=4096)
def _are_equivalent(given: str, right: str) -> bool:
    """math-verify's own timeouts cannot stop the arithmetic of an answer such as 9^{9^{9^9}}, so a worker runs it."""
    from trimtab.scorers.symbolic import are_equivalent

    # It would read "5 6" as 11, the time 4:30 as a ratio equal to 2:15, and a number in any base as decimal.
    bases = {*_BASE.findall(given), *_BASE.findall(right)}
    if re.search(r"(?<![\w^.])\d+ \d|\d:\d\d$", given) or len(bases) > 1:
        return False
    try:
        return shared_worker.call(are_equivalent, given, right, timeout=SECONDS_AN_ANSWER)
    except Fault as fault:
        log.warning("math-verify %s on %.200r, so that answer counts as wrong.", fault.what, given)
        return False
