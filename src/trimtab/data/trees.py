"""Read Open Assistant's exports: trees, threads, or messages that name their parent or hold their replies.

Each of a user's messages becomes a row, with the turns up to it, its ranked replies, and the best as its completion.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from trimtab.data.cells import is_missing, number, shown, structured
from trimtab.data.content import Messages
from trimtab.data.messages import within_limit
from trimtab.data.repeats import Groups
from trimtab.data.rows import Row
from trimtab.data.tally import Tally

LAYOUT = "Open Assistant"
MOST_MESSAGES = 2**62  # in a tree: no limit
_ROLES = {"prompter": "user", "user": "user", "system": "system", "assistant": "assistant"}
_LINKS = {"parent_id", "replies", "message_tree_id"}


def with_trees_unfolded(rows: Iterable[Row], tally: Tally | None) -> Iterator[Row]:
    """Yield other rows as they are. The rows that trees give come last, since a tree's messages may lie apart."""
    trees = None
    for row in rows:
        if not (messages := list(_messages(row))):
            yield row
            continue
        trees = trees or Groups()
        for message in messages:
            trees.add(str(row.plain.get("message_tree_id")), message)
    for tree in trees.each(MOST_MESSAGES) if trees else ():
        yield from _questions(tree, tally)


def _messages(row: Row) -> Iterator[Row]:
    """Yield each message that a row holds, as a row with its `parent_id`."""
    cells, waiting = row.plain, []
    if cells.keys() >= {"message_id", "text", "role"} and (cells.keys() & _LINKS or cells["role"] == "prompter"):
        waiting = [cells]
    elif "message_tree_id" in cells and isinstance(root := structured(row, cells.get("prompt")), dict):
        waiting = [root]
    elif "thread_id" in cells and isinstance(thread := structured(row, cells.get("thread")), list):
        waiting = thread[::-1]
    while waiting:
        message = waiting.pop()
        for field in ("message_id", "role", "text"):
            if not isinstance(message, dict) or not isinstance(message.get(field), str | int):
                raise row.error(f"one of its Open Assistant messages has no {field}. Add it.")
        replies = structured(row, message.get("replies")) or []
        if not isinstance(replies, list) or not all(isinstance(reply, dict) for reply in replies):
            raise row.error("its replies must be a list of messages.")
        waiting += [reply | {"parent_id": message["message_id"]} for reply in reversed(replies)]
        yield Row(row.where, {name: cell for name, cell in message.items() if name != "replies"}, row.separator)


def _questions(tree: list[Row], tally: Tally | None) -> Iterator[Row]:
    unreached = {str(message.plain["message_id"]): message for message in tree}  # threads repeat their first messages
    replies = defaultdict(list)
    for message in unreached.values():
        parent = message.plain.get("parent_id")
        if not _is_removed(message.plain):
            replies[None if is_missing(parent) else str(parent)].append(message)
    waiting: list[tuple[Row, Messages]] = [(root, []) for root in reversed(replies[None])]
    while waiting:
        message, before = waiting.pop()
        id_, speaker, text = (str(message.plain[field]) for field in ("message_id", "role", "text"))
        if not (role := _ROLES.get(speaker.strip().lower())):
            raise message.error(f"a message's role is {shown(speaker)}. Write prompter or assistant.")
        del unreached[id_]
        turns = within_limit(message, [*before, {"role": role, "content": text}])
        waiting += [(reply, turns) for reply in reversed(replies[id_])]
        if role == "user":
            yield _as_row(message, turns, replies[id_])
    if tally:
        for message in unreached.values():
            tally.leave_out(message, "being a message that is deleted, failed its review, or lacks its parent")


def _as_row(question: Row, turns: Messages, replies: list[Row]) -> Row:
    ranks = [None if is_missing(rank := each.plain.get("rank")) else number(each, "rank", rank) for each in replies]
    answers = [[{"role": "assistant", "content": str(each.plain["text"])}] for each in replies]
    best = min(range(len(replies)), key=lambda place: (ranks[place] is None, ranks[place]), default=None)
    others = {name: cell for name, cell in question.plain.items() if name not in ("role", "text", "rank")}
    own = {"prompt": turns, "completion": "" if best is None else answers[best], "responses": answers, "ranks": ranks}
    return Row(question.where, others | own, tree=LAYOUT)


def _is_removed(message: dict[str, Any]) -> bool:
    deleted, passed = (str(message.get(field)).lower() for field in ("deleted", "review_result"))
    return deleted in ("true", "1") or passed in ("false", "0")
