r"""Find the one answer that a response ends on.

It is found without a look at the right answer, so listing many candidates gains nothing. math-verify's own search is
not used: it reads a bare 2\sqrt{5} as 2, and falls back on an earlier number where it cannot read the last.
"""

import re
from typing import NamedTuple

_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)(?:</answer>|\Z)", re.S)
_BOX = re.compile(r"\\(?:boxed|fbox) *(?:\{|(?<= )(?=[\w\\-]))")
_BETWEEN_BOXES = re.compile(r"(?:[\s$,]|\\[()]|\\text\{|\}|\\quad|and|or){0,30}")
_VERDICT = r"(?:in)?correct|right|wrong|consistent|reasonable|valid|helpful|clear"  # "this answer is ..."
_LABELS = (
    # GSM8K's mark. Followed by words and then more lines, it is a Markdown heading.
    re.compile(r"#### *([-$]*\d[\d,./]*(?= *$)|(?![ #]|(?:final )?answer)[^\n]+\Z)", re.I | re.M),
    # "Answer:", "answer is", or the heading "Final Answer".
    re.compile(
        rf"(?:\banswer(?:(?: is)?\**:(?:\*\*)?| is\b(?! (?:{_VERDICT})\b))|^[#* ]*(?:final )?answer\**$)"
        r"\s*(?=([^\n]{0,2000}))",
        re.I | re.M,
    ),
    re.compile(r"^A: *([^\n]*)\Z", re.M),
)

_DISPLAYED = re.compile(r"\$\$.{1,1000}?\$\$|\\\[.{1,1000}?\\\]", re.S)
# LaTeX between its delimiters. The signs in "$5 for tea and $13" are none.
_DELIMITED = rf"{_DISPLAYED.pattern}|\\\(.{{1,1000}}?\\\)|(?<![\\\d])\$(?!\d[\d,.]* [a-z]{{2}})(?:\\\$|[^$\n])+\$(?!\d)"
_EXPRESSION = re.compile(
    rf"""(?x: (?: (?-x:{_DELIMITED})
    | \\[a-z]+\{{[A-Za-z .]*\}} | \\[A-Za-z]+ | \\[^\n]  # LaTeX, as it is often written: with no delimiters
    | (?<![A-Za-z])(?:sqrt|pi|sin|cos|tan|log|ln)(?![A-Za-z])
    | (?<=\d)[A-Za-z]{{1,2}}(?![A-Za-z])  # 2ab
    # A lone letter is a variable, unless it is a word or a unit.
    | (?<![^\W\d])(?<!['\u2019])(?![aAI]\ \w|[ap]\.m\b|(?<=\d\ )[mgshL](?!\ ?[-+^=]))[A-Za-z](?![A-Za-z'\u2019])
    | \d | (?<!\.)\.(?=\d) | (?<=\d)(?::(?=\d)|!(?=\ ?[-+*/=]))  # digits, and punctuation within a sum
    | [-+*/^_=<>(){{}}\[\]|,%$\ ] | [°±×÷·−–≤≥≈√π∞²³¼½¾]
    )+ )"""  # noqa: RUF001
)
_NEXT_WORD = re.compile(r"(?:square |cubic )?(?:[ap]\.m\.|and a half|or (?:more|less|fewer)|[A-Za-z]+)")
_NOISE = re.compile(
    r"<<[^<>]*>>|</?[a-z_]+>"  # GSM8K's calculator notes, and tags
    r"|(?<=\s)\((?=[^()]*(?<![\\a-z{])(?!sqrt|sin|cos|tan|log)[a-z]{3})[^()]*\)"  # a remark in brackets
    r"|(?<=\d) \([-+*/\d ]+\)(?! ?[-+*/=])"  # the working in "72 (48 + 24)"
    r"|^ *[-*] |^1\. (?=\D)|(?<![\w)])\*\*|\*\*(?![\w(])|`",  # Markdown, which 2**3 is not
    re.M,
)
_SENTENCE_END = re.compile(r"(?<=[.!;])(?<!\\[!;])(?<![ap]\.m\.)\s")
_REASON = re.compile(r"\b(?:since|because|as|which)\b|, not\b")
# These match the words before an expression.
_RESULT = re.compile(r"(?:\b(?:is|are|makes?|equals?|gives?)|=) $")
_ASIDE = re.compile(r"\b(?:in|for|after|over|on|per|during|from)(?: the| all)? $")
_JOINT = re.compile(r"(?:and|to) |(?:hours?|feet) (?:and )?|[^.\n]{0,20}\b(?:or|maybe|perhaps)\b[^.\n]{0,20}")
_DENIAL = re.compile(r"(?:(?:\bnot|n['\u2019]t)(?: be| equal(?: to)?)?|\b(?:more|less|greater|fewer) than|root of) $")


class FinalAnswer(NamedTuple):
    text: str
    expression: str  # the mathematics in it, as LaTeX, with any unit in a closing \text{}; empty if there is none
    is_marked: bool = True


class _Span(NamedTuple):
    before: str  # the words since the last expression
    expression: str
    unit: str  # the next word, which may be one


def final_answer(response: str) -> FinalAnswer:
    """With no mark, the answer is the last line, and the last expression."""
    if marked := marked_answer(response):
        return marked
    spans = _spans(response)
    return FinalAnswer(last_line(response), _with_rivals(spans, len(spans) - 1) if spans else "", is_marked=False)


def marked_answer(response: str) -> FinalAnswer | None:
    r"""Return the last answer under the strongest mark: <answer>, \boxed{}, "####", or a label such as "Answer:"."""
    tagged = _TAGGED.findall(response)
    text = _DISPLAYED.sub(lambda math: math[0].replace("\n", " "), tagged[-1] if tagged else response).strip()
    if boxed := _last_boxes(text):
        return FinalAnswer(", ".join(boxed), ", ".join(boxed))
    for label in _LABELS:
        if found := label.findall(text):
            return _stated(found[-1])
    return _stated(text) if tagged else None


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def _last_boxes(text: str) -> list[str]:
    """Return what the last box holds. Boxes with only "and", "or" or a comma between them are one list."""
    contents, following = list[str](), len(text)
    for box in reversed(list(_BOX.finditer(text))):
        rest = text[box.end() : following]
        content = _until_closing_brace(rest) if box[0].endswith("{") else re.split(r"[\s$]", rest)[0]
        if contents and not _BETWEEN_BOXES.fullmatch(rest[len(content) :]):
            break
        contents, following = [content, *contents], box.start()
    if contents[-1:] == [""]:  # an earlier box does not stand in for one that was cut off
        return [""]
    return list(dict.fromkeys(filter(None, contents)))


def _until_closing_brace(text: str) -> str:
    """A box that was cut off is empty."""
    depth = 1
    for place, character in enumerate(text):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if depth == 0:
            return text[:place]
    return ""


def _stated(text: str) -> FinalAnswer:
    """Read the words after a mark, which may hold other numbers beside the answer."""
    spans = _spans(_REASON.split(_SENTENCE_END.split(_NOISE.sub("", text))[0])[0])
    if spans and not spans[0].before.strip():  # "72 clips in 2 months", or "3 crates of 24 make 72"
        places = [place for place, span in enumerate(spans) if "=" in span.expression or _RESULT.search(span.before)]
    else:  # "She sold 72 clips in 2 months"
        spans = _spans(text)
        places = [place for place, span in enumerate(spans) if "=" in span.expression or not _ASIDE.search(span.before)]
    return FinalAnswer(text, _with_rivals(spans, max(places, default=0)) if spans else "")


def _spans(text: str) -> list[_Span]:
    """Split prose into its expressions. A lone letter or mark is none, unless LaTeX's delimiters say so."""
    text = re.sub(r"(?<![\d)] )\b(?:negative|minus) (?=\d)", "-", _NOISE.sub("", text))
    spans, end = [], 0
    for found in _EXPRESSION.finditer(text):
        if re.search(r"[\d¼½¾π∞]|\\[A-Za-z(\[]|\$.+\$|\w ?[-+*/^=] ?\w", found[0]):
            if found[0].startswith("-") and text[found.start() - 1 : found.start()].isalpha():
                continue  # a hyphen, as in COVID-19
            word = _NEXT_WORD.match(text, found.end())
            before = text[end : found.start()].rstrip(" ") + (" = " if found[0].lstrip().startswith("=") else " ")
            unit = word[0] if word and not re.search(r"(?:,|\d[a-z]+) *$", found[0]) else ""
            spans.append(_Span(before, _bare(found[0]), unit))
            end = found.end()
    return spans


def _bare(expression: str) -> str:
    """Remove the delimiters, and the punctuation of the sentence around it."""
    bare = re.sub(r"^[ ,]*[-\N{EN DASH}] |(?<!\\)(?:\$|\\[()\[\]])", "", expression).strip(" ,*_").rstrip(".")
    bare = re.sub(r"^(?:[=≈]|\\approx)|(?:[-/]|\\[,;]?)$", "", bare).strip()
    is_closed = sum(map(bare.count, "([")) == sum(map(bare.count, ")]"))
    return bare if is_closed else bare.strip("()[] ")


def _with_rivals(spans: list[_Span], place: int) -> str:
    """Return an expression, in one list with any joined to it, as in "7 or 8". "Not 7" is no answer."""
    first = last = place
    while first > 0 and _JOINT.fullmatch(spans[first].before):
        first -= 1
    while last + 1 < len(spans) and _JOINT.fullmatch(spans[last + 1].before):
        last += 1
    if _DENIAL.search(spans[first].before):
        return ""
    listed = ", ".join(span.expression for span in spans[first : last + 1])
    return f"{listed} \\text{{ {spans[last].unit}}}" if spans[last].unit else listed
