"""Reasoning that a template opens or closes, turns that the next one ends, and long dialogues."""

import random
import re
from unittest.mock import patch

import pytest

from tests.data.chat_families import DEEPSEEK_R1, FAMILIES, VERBATIM, Family, codec_of
from tests.data.conversations import conversation, for_template
from tests.data.samples import assistant, user
from trimtab.data.turns import dialogue_rows, encode_dialogue, encode_response, end_of_turn, marked
from trimtab.errors import InputError

REASONED = [assistant("4") | {"reasoning_content": "hm"}, assistant("<think>\nhm\n</think>\n\n4")]
CALL = assistant("") | {"tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {"a": "é"}}}]}
OFF = "{% set enable_thinking = enable_thinking if enable_thinking is defined else false %}"


@pytest.mark.parametrize("answer", REASONED)
@pytest.mark.parametrize(("key", "policy_data"), [("demonstrations", None), ("preferences", "preferences")])
def test_reasoning_is_refused_where_thinking_is_off(prepare, key, policy_data, answer):
    codec = codec_of(FAMILIES["Qwen3"], OFF)
    rows = [{"prompt": [user("q")], "completion": [answer], "chosen": [answer], "rejected": "5"}]
    with pytest.raises(InputError, match=r"line 1: .*data\.chat_template_args: \{enable_thinking: true\}"):
        prepare(key, rows, codec=codec, policy_data=policy_data)
    assert prepare("preferences", rows, codec=codec)["rows"] == 1, "a reward model reads no reasoning"


@pytest.mark.parametrize("answer", ["4", "<think>\n\n</think>\n\n4"])
def test_an_answer_without_reasoning_follows_the_closed_block(prepare, answer):
    report = prepare(
        "demonstrations", [{"messages": [user("q"), assistant(answer)]}], codec=codec_of(FAMILIES["Qwen3"], OFF)
    )
    assert report["rendered"].endswith("assistant\n<think>\n\n</think>\n\n⟦4<|im_end|>⟧")


@pytest.mark.parametrize("answer", REASONED)
@pytest.mark.parametrize("family", [FAMILIES["Qwen3"], FAMILIES["Qwen3.5"], FAMILIES["GLM-4.5"], DEEPSEEK_R1])
def test_reasoning_is_learned_in_one_block(family, answer):
    text = marked(codec := codec_of(family), encode_response(codec, [user("q")], answer))
    assert text.count("<think>") == 1 and re.search(r"⟦(\s*<think>)?\s*hm\s*</think>\s*4<", text)


def test_a_scorer_sees_the_tag_that_the_prompt_opened():
    codec = codec_of(DEEPSEEK_R1)
    sampled = codec.ids("hm\n</think>\n4<|end_of_sentence|>")
    for prompt in ([user("q")], codec.render([user("q")], True)):
        text = codec.decode(prompt, sampled)
        assert text == "<think>\nhm\n</think>\n4"
        assert encode_response(codec, prompt, text).ids == codec.encode(prompt) + sampled
    assert codec.decode("Close this <think>", sampled) == "hm\n</think>\n4"


def test_the_next_turns_tag_ends_an_answer_and_reaches_no_scorer():
    codec = codec_of(FAMILIES["GLM-4.5"])
    assert codec.spelled(end_of_turn(codec)) == "<|user|><|observation|>"
    assert marked(codec, encode_response(codec, [user("q")], CALL)).endswith("</tool_call><|observation|>⟧")
    [row] = encode_dialogue(codec, [user("q"), assistant("f()"), {"role": "tool", "content": "r"}], "a")
    assert re.findall(r"</think>(.*?)⟧", marked(codec, row)) == ["f()<|observation|>", "a<|user|>"]
    assert codec.decode([user("q")], codec.ids("a<|user|>")) == "a"


@pytest.mark.parametrize("spelling", ["'' + call.function.arguments", "call.function.arguments"])
def test_a_template_that_joins_or_prints_arguments_gets_json(spelling):
    codec = codec_of(Family(VERBATIM.template.replace("call.function.arguments | tojson", spelling), "<|end|>"))
    assert marked(codec, encode_response(codec, [user("q")], CALL)).endswith('⟦f({"a": "é"})<|end|>⟧')


@pytest.mark.parametrize(("family", "limit"), [(VERBATIM, None), (FAMILIES["GLM-4.5"], None), (FAMILIES["Qwen3"], 40)])
def test_ten_times_the_turns_are_not_rendered_many_more_times(family, limit):
    def rendered(exchanges):
        codec, messages = codec_of(family), [user("question"), assistant("answer")] * exchanges
        with patch.object(codec.chat, "render", wraps=codec.chat.render) as render:
            dialogue_rows(codec, messages[:-1], messages[-1], limit)
        return sum(len(call.args[0]) for call in render.call_args_list)

    assert rendered(200) < 13 * rendered(20)


def test_old_exchanges_are_left_out_only_where_the_cut_would_take_them():
    codec, limit = codec_of(FAMILIES["Qwen3"]), 60
    *prompt, answer = for_template(conversation(random.Random(0), 12, tools=False))
    whole, short = (dialogue_rows(codec, prompt, answer, each) for each in (None, limit))
    assert whole != short
    assert [codec.prompt(lead, limit).ids for lead, _ in short] == [codec.prompt(lead, limit).ids for lead, _ in whole]
