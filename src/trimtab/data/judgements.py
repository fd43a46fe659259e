"""The ways in which a row says which response is better. Each becomes one grade a response; higher is better."""

from itertools import count, takewhile
from typing import Any, NamedTuple

from trimtab.config.columns import COLUMN_NAMES
from trimtab.config.data import WinnerValues
from trimtab.data.cells import is_missing, number, shown, structured
from trimtab.data.columns import Fields
from trimtab.data.rows import MAX_RESPONSES, Row, plain_name
from trimtab.errors import InputError

FIRST, SECOND = ("a", "model_a", "left", "first"), ("b", "model_b", "right", "second")
NEITHER = ("", "nan", "tie", "tie_(bothbad)", "both_bad", "draw", "equal", "both", "neither", "none")


class Graded(NamedTuple):
    column: str
    cell: Any
    grade: float | None  # None if nobody rated it


def graded(fields: Fields, winner_values: WinnerValues | None) -> list[Graded]:
    """Return the row's responses, each with its grade."""
    match fields.layout.form:
        case "pair":
            return _sides(fields, "chosen", 1) + _sides(fields, "rejected", 0)
        case "rated":
            return [Graded(fields.column("response"), fields.need("response"), _rating(fields, "reward"))]
        case "winner" | "two ratings" as form:
            sides = [(fields.column(role), fields.need(role)) for role in ("first", "second")]
            ratings = (_rating(fields, role) for role in ("first_rating", "second_rating"))
            grades = _by_winner(fields, winner_values) if form == "winner" else ratings
            return [Graded(column, cell, grade) for (column, cell), grade in zip(sides, grades, strict=True)]
    responses = _responses(fields)
    pairs = zip(responses, _by_numbers(fields, len(responses)), strict=True)
    return [Graded(fields.column("responses"), cell, grade) for cell, grade in pairs]


def too_many_responses(row: Row) -> InputError:
    return row.error(f"its prompt has more than {MAX_RESPONSES:,} responses, the limit. Keep fewer.")


def _sides(fields: Fields, role: str, grade: float) -> list[Graded]:
    """A side of a pair may list several texts."""
    cell = fields.need(role)
    is_several = isinstance(cell, list) and {type(each) for each in cell} == {str}
    if is_several and len(cell) > MAX_RESPONSES:
        raise too_many_responses(fields.row)
    return [Graded(fields.column(role), each, grade) for each in (cell if is_several else [cell])]


def _rating(fields: Fields, role: str) -> float | None:
    return None if is_missing(fields.need(role)) else fields.number(role)


def _responses(fields: Fields) -> list[Any]:
    row = fields.row
    if "sample0" in fields.layout.names("responses"):
        numbered = list(takewhile(row.plain.__contains__, (f"sample{n}" for n in count())))
        row.uses |= dict.fromkeys(numbered, "responses")
        responses = [row.plain[name] for name in numbered]
    else:
        responses = structured(row, fields.need("responses"))
    if not isinstance(responses, list):
        raise row.error(f"{fields.column('responses')} must be a list, or the columns sample0, sample1, ...")
    if len(responses) > MAX_RESPONSES:
        raise too_many_responses(row)
    return responses


def _by_numbers(fields: Fields, responses: int) -> list[float | None]:
    row, form, indexes = fields.row, fields.layout.form, range(responses)
    column, cell = fields.column(form), structured(row, fields.need(form))
    if not responses or (not isinstance(cell, list) and is_missing(cell)):
        return [None] * responses
    values = [None if is_missing(v) else number(row, column, v) for v in (cell if isinstance(cell, list) else [cell])]
    # As indexes, [0, 1] would be a tie of two responses. Only the `label` stage means that.
    is_one_hot = isinstance(cell, list) and len(values) == responses and set(values) <= {0, 1}
    if form == "best" and is_one_hot and row.plain.get("labelled_by") != "model":
        return values
    if form == "best" and values and set(values) <= set(indexes):
        return [float(index in values) for index in indexes]
    if form == "ranking" and len(values) == responses and set(values) == set(indexes):
        return [-values.index(index) for index in indexes]
    if form in ("ratings", "ranks") and len(values) == responses:
        return values if form == "ratings" else [rank and -rank for rank in values]
    wanted = {
        "best": f"be a response's index, from 0 to {indexes[-1]}, or list a 1 or a 0 for each response",
        "ranking": f"list the indexes 0 to {indexes[-1]}, best first. For each response's place, call the column ranks",
    }
    raise row.error(f"{column} is {shown(cell)}. It must {wanted.get(form, 'have one number a response')}.")


def _by_winner(fields: Fields, values: WinnerValues | None) -> list[float]:
    cell, values = fields.need("winner"), values or fields.layout.winner_values
    winner = _most_votes(fields.row, cell) if fields.column("winner") == "annotations.result" else _word(cell)
    meanings = [
        *([(values.first, values.second, values.tie)] if values else []),
        (fields.names["first"], fields.names["second"], ()),
        ((*FIRST, *COLUMN_NAMES["first"]), (*SECOND, *COLUMN_NAMES["second"]), NEITHER),
    ]
    for meaning in meanings:
        first, second, tie = (winner in map(_word, words) for words in meaning)
        if first or second or tie:
            return [float(first), float(second)]
    # 1 is the first response to some tools and the second to others.
    raise fields.row.error(
        f"in {fields.column('winner')}, the winner {shown(cell)} could be either response. Write a, b or tie, or say "
        "what the values mean: data.winner_values: {first: [VALUE], second: [VALUE], tie: [VALUE]}."
    )


def _word(cell: Any) -> str:
    return "" if cell is None else plain_name(str(cell)).removesuffix(".0")


def _most_votes(row: Row, annotations: Any) -> str:
    """Return the side that most of Label Studio's annotations chose."""
    try:
        results = [result for each in annotations if not each.get("was_cancelled") for result in each["result"]]
        votes = [result["value"].get("selected") for result in results if result["type"] == "pairwise"]
    except (AttributeError, KeyError, TypeError) as error:
        raise row.error("its annotations are not as Label Studio writes them. Export it as JSON.") from error
    lead = votes.count("left") - votes.count("right")
    return "left" if lead > 0 else "right" if lead < 0 else "tie"
