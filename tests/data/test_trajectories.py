"""Responses of several turns are compared from their first difference, by the assistant's tokens alone."""

import json
import re

import pytest
import torch

from tests.data.chat_families import FAMILIES, VERBATIM, codec_of
from tests.data.samples import assistant, user
from trimtab.data.turns import Demonstration, marked
from trimtab.methods.reward_modelling import Comparison, Comparisons


def looked_up(port, result="06:10", id_="c1"):
    call = {"id": id_, "function": {"name": "tide", "arguments": {"port": port}}}
    return [assistant("") | {"tool_calls": [call]}, {"role": "tool", "content": result, "tool_call_id": id_}]


ASKED, GOOD, BAD = [user("Tide?")], [*looked_up("Oban"), assistant("Six.")], [assistant("Noon.")]
GOOD_TEXT = '⟦tide({"port": "Oban"})<|end|>⟧<|start|>tool:06:10<|end|><|start|>assistant:⟦Six.<|end|>⟧'


@pytest.fixture
def compared(prepare):
    """Return what follows the prompt on each side, as DPO and KTO read it."""

    def sides(row, family=VERBATIM, key="preferences", **settings):
        codec = codec_of(family)
        table = prepare(
            key, row if isinstance(row, list) else [row], codec=codec, policy_data="preferences", **settings
        )["table"]
        rows = [Comparison(**{name: each[name] for name in Comparison._fields}) for each in table]
        responses = Comparisons(rows).responses(torch.device("cpu"))
        pairs = zip(responses.ids(), responses.sampled.tolist(), strict=True)
        return [marked(codec, Demonstration(ids, sampled[: len(ids)])) for ids, sampled in pairs]

    return sides


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": ASKED, "chosen": GOOD, "rejected": BAD},
        {"prompt": "Tide?", "chosen": GOOD, "rejected": "Noon."},
        {"prompt": ASKED, "chosen": ASKED + GOOD, "rejected": ASKED + BAD},
        {"chosen": ASKED + GOOD, "rejected": ASKED + BAD},
        {"messages": ASKED + GOOD, "chosen": GOOD, "rejected": BAD},
        {"messages": ASKED + GOOD, "rejected_response": "Noon."},
        {"prompt": ASKED, "responses": [GOOD, BAD], "ratings": [2, 1]},
    ],
)
def test_a_call_is_preferred_and_its_result_earns_no_loss(compared, row):
    assert compared(row) == [GOOD_TEXT, "⟦Noon.<|end|>⟧"]


@pytest.mark.parametrize("row", [{"prompt": ASKED, "completion": GOOD}, {"messages": ASKED + GOOD}])
def test_feedback_is_about_all_that_follows_the_question(compared, row):
    other = {"prompt": [user("So?")], "completion": BAD, "label": False}
    assert compared([row | {"label": True}, other], key="feedback", validation_share=1e-9)[0] == GOOD_TEXT


def test_a_call_that_both_sides_make_belongs_to_the_prompt_whatever_its_id(compared):
    row = {"prompt": ASKED, "chosen": GOOD, "rejected": looked_up("Oban", id_="c2") + BAD}
    assert compared(row) == ["⟦Six.<|end|>⟧", "⟦Noon.<|end|>⟧"]


def test_results_that_differ_earn_no_loss(compared):
    sides = compared({"prompt": ASKED, "chosen": GOOD, "rejected": looked_up("Oban", "12:00") + BAD})
    assert [re.findall("⟦(.*?)⟧", side) for side in sides] == [["Six.<|end|>"], ["Noon.<|end|>"]]


def test_a_cut_keeps_each_tokens_mark(compared):
    chosen, _ = compared({"prompt": ASKED, "chosen": GOOD, "rejected": BAD}, max_length=55)
    assert "⟧<|start|>tool" in chosen and "Six" not in chosen and GOOD_TEXT.startswith(chosen)


@pytest.mark.parametrize("name", ["Qwen3", "gpt-oss", "GLM-4.5", "Mistral Nemo"])
def test_each_answer_stays_as_it_was_written_where_the_template_would_rewrite_it(compared, name):
    chosen = [GOOD[0] | {"thinking": "Look."}, *GOOD[1:], user("Sure?"), assistant("Yes.")]
    text, _ = compared({"prompt": ASKED, "chosen": chosen, "rejected": BAD}, FAMILIES[name])
    call, first, second = re.findall("(?s)⟦(.*?)⟧", text)
    assert (
        "Oban" in call and ("Look." in call) == bool(FAMILIES[name].reasoning) and "Six." in first and "Yes." in second
    )
    assert [text.count(each) for each in ("Oban", "06:10", "Six.", "Sure?")] == [1] * 4
    assert not re.search("06:10|Sure", call + first + second)


def test_a_reward_model_reads_the_whole_trajectory_without_its_reasoning(prepare):
    codec, chosen = codec_of(VERBATIM), [GOOD[0] | {"thinking": "Look."}, *GOOD[1:]]
    report = prepare("preferences", [{"prompt": ASKED, "chosen": chosen, "rejected": BAD}], codec=codec)
    [row] = report["table"]
    assert codec.spelled(row["tails"][0]).startswith(re.sub("[⟦⟧]", "", GOOD_TEXT).removesuffix("<|end|>"))
    assert report["removed"] == "Look."


def test_arenas_lists_of_turns_are_dialogues(compared):
    cells = {"prompt": ["q", "r"], "response_a": ["a", "b"], "response_b": ["c", "d"]}
    row = {name: json.dumps(texts) for name, texts in cells.items()} | {"winner_model_a": 1, "winner_model_b": 0}
    assert compared(row)[1] == "⟦c<|end|>⟧<|start|>user:r<|end|><|start|>assistant:⟦d<|end|>⟧"
