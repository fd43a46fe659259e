"""Which tokens earn loss, and what reaches the chat template."""

import random
import re

import pytest

from tests.tiny import GOOD, PLAIN, sentence
from trimtab.data.codec import Codec
from trimtab.data.content import without_reasoning
from trimtab.data.records import Reader
from trimtab.data.rows import Row
from trimtab.data.turns import encode_dialogue, end_of_turn, marked
from trimtab.data.unrendered import unrendered_fields
from trimtab.errors import InputError

CHATML = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
OPEN = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
# Only the last answer keeps its reasoning, as in Qwen3.
REASONING = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{% if loop.last and m.reasoning_content %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}<|end|>{% endfor %}" + OPEN
)
# The prompt opens the reasoning, and stored answers lose it, as in DeepSeek-R1.
OPENS_REASONING = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n<think>{% endif %}"
)
TOOLS = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}{% for m in messages %}<|start|>{{ m.role }}\n"
    "{{ m.content }}{% for call in m.tool_calls %}{{ call.function.name }}({{ call.function.arguments.city }})"
    "{% endfor %}<|end|>{% endfor %}" + OPEN
)


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


@pytest.fixture
def codec_with(models):
    def load(template):
        codec = Codec.load(models())
        codec.tokenizer.chat_template = template
        return codec

    return load


def shown(codec, *messages):
    return [marked(codec, row) for row in encode_dialogue(codec, list(messages[:-1]), messages[-1])]


def test_every_assistant_turn_earns_loss_with_its_end_token_and_nothing_else_does(codec_with):
    messages = [{"role": "system", "content": "be"}, user("we"), assistant("good"), user("it"), assistant("bad")]
    assert shown(codec_with(CHATML + OPEN), *messages) == [
        "<|start|>system\nbe<|end|>\n<|start|>user\nwe<|end|>\n<|start|>assistant\n⟦good<|end|>⟧\n"
        "<|start|>user\nit<|end|>\n<|start|>assistant\n⟦bad<|end|>⟧"
    ]


@pytest.mark.parametrize("seed", range(5))
def test_a_random_dialogue_is_the_templates_own_text_and_only_answers_are_marked(codec_with, seed):
    rng, codec = random.Random(seed), codec_with(CHATML + OPEN)
    messages = [
        role(sentence(rng, GOOD + PLAIN + ["é", "{{"], rng.randrange(1, 5)))
        for role in (user, assistant) * rng.randrange(1, 4)
    ]
    [row] = encode_dialogue(codec, messages[:-1], messages[-1])
    assert codec.spelled(row.ids) + "\n" == codec.tokenizer.apply_chat_template(messages, tokenize=False)
    assert re.findall("⟦(.*?)<\\|end\\|>⟧", marked(codec, row)) == [turn["content"] for turn in messages[1::2]]


def test_a_plain_completion_gets_the_end_token(codec_with):
    [row] = encode_dialogue(codec := codec_with(None), "the soup", " was good")
    assert marked(codec, row) == "the soup⟦ was good<|end|>⟧"


def test_a_template_that_rewrites_earlier_turns_gives_a_row_for_each(codec_with):
    messages = [
        user("we"),
        assistant("good", reasoning_content="hm"),
        user("it"),
        assistant("bad", reasoning_content="so"),
    ]
    first, second = shown(codec_with(REASONING), *messages)
    assert first.endswith("assistant\n⟦<think>hm</think>good<|end|>⟧")
    assert second.endswith(
        "assistant\ngood<|end|><|start|>user\nit<|end|><|start|>assistant\n⟦<think>so</think>bad<|end|>⟧"
    )


@pytest.mark.parametrize("answer", [assistant("<think>hm</think>good"), assistant("good", reasoning_content="hm")])
def test_reasoning_that_a_template_would_cut_is_learned_as_it_is_generated(codec_with, answer):
    [row] = shown(codec_with(OPENS_REASONING), user("we"), answer)
    assert row.endswith("assistant\n<think>⟦hm</think>good<|end|>⟧")


def test_a_reward_model_reads_the_answer_without_the_reasoning(codec_with):
    codec = codec_with(REASONING)
    reasoned = (assistant("good", reasoning_content="hm"), "<think>hm</think>\ngood")
    assert [codec.scored_ids([user("we")], each) for each in reasoned] == [codec.scored_ids([user("we")], "good")] * 2


CALL = {"type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
OPENAI = {
    "tools": [{"type": "function", "function": {"name": "weather"}}],
    "messages": [user("we"), assistant(None, tool_calls=[CALL]), {"role": "tool", "content": "bad"}, assistant("poor")],
}
SHAREGPT = {
    "tools": '[{"name": "weather"}]',
    "conversations": [
        {"from": "human", "value": "we"},
        {"from": "function_call", "value": '{"name": "weather", "arguments": {"city": "Oslo"}}'},
        {"from": "observation", "value": "bad"},
        {"from": "gpt", "value": "poor"},
    ],
}


@pytest.mark.parametrize("cells", [OPENAI, SHAREGPT])
def test_tools_and_their_calls_reach_the_template_or_are_reported(codec_with, cells):
    prompt, response = Reader({}).demonstration(Row("here", cells))
    [row] = encode_dialogue(codec := codec_with(TOOLS), prompt, response)
    assert marked(codec, row) == (
        "[weather]<|start|>user\nwe<|end|><|start|>assistant\n⟦weather(Oslo)<|end|>⟧"
        "<|start|>tool\nbad<|end|><|start|>assistant\n⟦poor<|end|>⟧"
    )
    assert not unrendered_fields(codec.chat, prompt, [response])
    lost = unrendered_fields(codec_with(CHATML + OPEN).chat, prompt, [response])
    assert lost == {"tools", "tool_calls", "tool_calls.arguments"}


SYSTEM = {"role": "system", "content": "be"}


@pytest.mark.parametrize(
    "cells",
    [
        {"messages": [SYSTEM, user("a"), assistant("b"), user("c\nd"), assistant("e")]},
        {"Messages": [SYSTEM, user("a"), assistant("b"), user("c\nd"), assistant("e"), user("unanswered")]},
        {"prompt": [SYSTEM, user("a")], "completion": [assistant("b"), user("c\nd"), assistant("e")]},
        {"prompt": "a", "messages": [SYSTEM, user("a"), assistant("b"), user("c\nd"), assistant("e")]},
        {
            "response": "e",
            "tools": ["hammer"],
            "messages": [SYSTEM, user("a"), assistant("b"), user("c\nd"), assistant("e")],
        },
        {"system": "be", "history": [["a", "b"]], "instruction": "c", "input": "d", "output": "e"},
        {
            "system": "be",
            "conversations": [
                {"from": who, "value": text}
                for who, text in zip(["human", "gpt"] * 2, ["a", "b", "c\nd", "e"], strict=True)
            ],
        },
    ],
)
def test_every_layout_gives_the_same_demonstration(cells):
    assert Reader({}).demonstration(Row("here", cells)) == ([SYSTEM, user("a"), assistant("b"), user("c\nd")], "e")


@pytest.mark.parametrize("tag", ["<think>", "<answer>", "<|answer|>", "<|end_of_solution|>", "[ANSWER]", "<step1>"])
def test_tags_reach_a_scorer_and_control_tokens_do_not(codec_with, tag):
    codec = codec_with("<|user|><think>")
    controls = ["<|user|>", "<end_of_turn>", "<|end_of_text|>", "<|eom_id|>", "[PAD]", "<|reserved_special_token_3|>"]
    codec.tokenizer.add_tokens([tag, *controls], special_tokens=True)
    assert codec.decode("", codec.ids(f"<|start|>{tag}good{''.join(controls)}<|end|>")) == f"{tag}good"


def test_a_prompt_beside_a_text_column_is_refused_as_ambiguous():
    with pytest.raises(InputError, match="no response column"):
        Reader({}).demonstration(Row("here", {"prompt": "a", "text": "b"}))


def test_a_template_that_moves_the_system_message_keeps_it_in_the_prompt(codec_with):
    template = (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[I]"
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}{{ m.content }}[/I]"
        "{% else %}{{ m.content }}<|end|>{% endif %}{% endfor %}"
    )
    assert shown(codec_with(template), SYSTEM, user("we"), assistant("good")) == ["[I]be we[/I]⟦good<|end|>⟧"]


@pytest.mark.parametrize(
    ("answer", "wanted"), [("<think>\nhm\n</think>\n\nd", "hm\n</think>\n\nd"), ("<b>", "</think><b>")]
)
def test_an_answer_keeps_its_exact_text_after_a_prompt_that_opens_the_reasoning(codec_with, answer, wanted):
    [row] = shown(codec_with(OPENS_REASONING), user("we"), assistant(answer))
    assert row.endswith(f"<think>⟦{wanted}<|end|>⟧")


def test_reasoning_that_the_prompt_opened_and_the_limit_cut_off_has_no_answer(codec_with):
    codec = codec_with(OPENS_REASONING)
    responses = [codec.decode([user("we")], codec.ids(text)) for text in ("maybe 7", "maybe 7</think>8")]
    assert list(map(without_reasoning, responses)) == ["", "8"]


def test_the_end_of_a_turn_need_not_be_the_tokenizers_end_token(codec_with):
    codec = codec_with(CHATML.replace("<|end|>", "<|start|>") + OPEN)
    assert codec.spelled(end_of_turn(codec)) == "<|start|>"
