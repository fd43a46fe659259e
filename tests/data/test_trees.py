"""Each of Open Assistant's exports gives dialogues, rankings and prompts."""

import pytest

from tests.data.chat_families import VERBATIM, codec_of
from tests.data.files import FORMATS, saved
from tests.data.samples import assistant, user
from trimtab.data.records import Reader
from trimtab.errors import InputError


def node(text, *replies, rank=None, deleted=False):
    role = "prompter" if text.endswith("?") else "assistant"
    own = {"message_id": text, "parent_id": None, "text": text, "role": role, "rank": rank, "deleted": deleted}
    return own | {"replies": [reply | {"parent_id": text} for reply in replies]}


ROOT = node(
    "Where?",
    node("No idea.", rank=1),
    node("North.", node("Far?", node("Very.")), node("Cold?"), rank=0),
    node("Spam.", node("What?", node("More spam.")), deleted=True),
)


def threads(message, before=()):
    thread = [*before, {name: cell for name, cell in message.items() if name != "replies"}]
    return [thread, *(each for reply in message["replies"] for each in threads(reply, thread))]


EXPORTS = {
    "trees": [{"message_tree_id": "t", "prompt": ROOT}],
    "nested": [ROOT],
    "threads": [{"thread_id": thread[-1]["text"], "thread": thread} for thread in threads(ROOT)],
    "messages": [thread[-1] | {"message_tree_id": "t"} for thread in threads(ROOT)],
}


@pytest.mark.parametrize("export", EXPORTS)
@pytest.mark.parametrize("name", ["lines.jsonl", "json-cells.csv", "table.parquet"])
def test_the_best_replies_are_learned_and_the_ranked_ones_compared(prepare, export, name):
    content, codec = FORMATS[name](EXPORTS[export]), codec_of(VERBATIM)
    report = prepare("demonstrations", content, name, codec)
    answers = [[id_ for id_, on in zip(row["ids"], row["trained"], strict=True) if on] for row in report["table"]]
    assert list(map(codec.spelled, answers)) == ["North.<|end|>", "Very.<|end|>"]
    assert report["layout"] == "Open Assistant" and sorted(report["dropped"].values()) == [1, 3]

    report = prepare("preferences", content, name, codec, policy_data="preferences")
    [row] = report["table"]
    assert report["example"]["responses"] == ["No idea.", "North."] and row["best"] == [1]


def test_messages_may_come_in_any_order_and_each_question_is_a_prompt(tmp_path):
    reader = Reader({})
    prompts = list(map(reader.prompt, reader.rows(saved(tmp_path, "a.jsonl", EXPORTS["messages"][::-1]))))
    assert prompts == [[user("Where?")], *([user("Where?"), assistant("North."), user(q)] for q in ("Cold?", "Far?"))]


def test_a_config_that_gives_the_text_a_role_reads_it_as_it_is(prepare):
    assert prepare("prompts", EXPORTS["messages"], columns={"prompt": "text"})["rows"] == len(EXPORTS["messages"])


@pytest.mark.parametrize(("field", "fault"), [({"text": None}, "has no text"), ({"role": "bot."}, "role is 'bot.'")])
def test_a_malformed_reply_is_refused(prepare, field, fault):
    with pytest.raises(InputError, match=f"line 1: .* {fault}"):
        prepare("demonstrations", [node("Where?", node("North.") | field)], codec=codec_of(VERBATIM))
