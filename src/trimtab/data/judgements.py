"""The ways in which a row says which response is better. Each becomes one grade a response; higher is better."""

from collections.abc import Iterable, Iterator
from itertools import count, takewhile
from typing import Any

from trimtab.data.columns import Columns, number
from trimtab.data.tables import Row, plain_name

FIRST, SECOND = ("a", "model_a", "left", "first"), ("b", "model_b", "right", "second")
NEITHER = ("", "tie", "tie_(bothbad)", "draw", "equal", "both", "neither", "none")


def judged_rows(columns: Columns, rows: Iterable[Row]) -> Iterator[Row]:
    """One row a judgement. Rows that each rate one response are gathered by prompt, and come last."""
    rated: dict[str, Row] = {}
    for row in map(_from_label_studio, rows):
        if columns.has(row, "chosen") or not (columns.has(row, "response") and columns.has(row, "reward")):
            yield row
            continue
        prompt = columns.need(row, "prompt")
        group = rated.setdefault(repr(prompt), Row(row.where, {"prompt": prompt, "responses": [], "ratings": []}))
        group.cells["responses"].append(columns.get(row, "response"))
        group.cells["ratings"].append(number(row, columns.get(row, "reward")))
    yield from rated.values()


def graded(columns: Columns, row: Row) -> tuple[list[Any], list[float]]:
    """The row's responses, and their grades."""
    form = next((role for role in ("chosen", "best", "ratings", "ranks", "ranking") if columns.has(row, role)), None)
    if not form and (columns.has(row, "winner") or columns.has(row, "first")):
        return [columns.need(row, "first"), columns.need(row, "second")], _by_winner(columns, row)
    if form in ("chosen", None):
        return [columns.need(row, "chosen"), columns.need(row, "rejected")], [1, 0]

    numbered = [row.plain[name] for name in takewhile(row.plain.__contains__, (f"sample{n}" for n in count()))]
    responses, cell = numbered or columns.need(row, "responses"), columns.get(row, form)
    if not isinstance(responses, list) or not responses:
        raise row.error("responses must be a list, or the columns sample0, sample1, ...")
    values, indexes = [number(row, v) for v in (cell if isinstance(cell, list) else [cell])], range(len(responses))
    if form == "best" and values and set(values) <= set(indexes):
        return responses, [float(index in values) for index in indexes]
    if form == "ranking" and sorted(values) == list(indexes):
        return responses, [-values.index(index) for index in indexes]
    if form in ("ratings", "ranks") and len(values) == len(responses):
        return responses, values if form == "ratings" else [-rank for rank in values]
    wanted = {
        "best": f"be a response's index, from 0 to {indexes[-1]}",
        "ranking": f"list the indexes 0 to {indexes[-1]}, best first. For each response's place, call the column ranks",
    }
    raise row.error(f"{form} is {cell!r}. It must {wanted.get(form, 'have one number a response')}.")


def _by_winner(columns: Columns, row: Row) -> list[float]:
    cell = columns.need(row, "winner")
    winner = plain_name("" if cell is None else str(cell))
    grades = [winner in (*columns.names[role], *words) for role, words in (("first", FIRST), ("second", SECOND))]
    if not any(grades) and winner not in NEITHER:
        # 1 is the first response to some tools and the second to others.
        raise row.error(f"the winner {cell!r} could be either response. Write a, b, tie, or the winning column's name.")
    return [float(grade) for grade in grades]


def _from_label_studio(row: Row) -> Row:
    """A task of its pairwise export, as a row with a winner. Most votes win."""
    data, annotations = row.cells.get("data"), row.cells.get("annotations")
    if not (isinstance(data, dict) and isinstance(annotations, list)):
        return row
    try:
        results = [result for each in annotations if not each.get("was_cancelled") for result in each["result"]]
        votes = [result["value"].get("selected") for result in results if result["type"] == "pairwise"]
    except (AttributeError, KeyError, TypeError) as error:
        raise row.error("its annotations are not as Label Studio writes them. Export it as JSON.") from error
    lead = votes.count("left") - votes.count("right")
    return Row(row.where, data | {"winner": "left" if lead > 0 else "right" if lead < 0 else "tie"})
