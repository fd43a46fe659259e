"""Each field of a message is read, counted by name, or refused by name."""

import re

import pytest

from tests.data.chat_families import FAMILIES, VERBATIM, Family, codec_of
from tests.data.samples import assistant, system, user
from trimtab.data.messages import LOSS_MARKS, MASKS
from trimtab.data.records import Reader
from trimtab.data.rows import Row
from trimtab.data.split import prompt_id
from trimtab.data.tally import reading_lines
from trimtab.data.turns import Demonstration, marked
from trimtab.errors import InputError

CALL = {"name": "tide", "arguments": {"port": "Oban"}}


@pytest.fixture
def learned(prepare):
    """Return the report on some rows of demonstrations, with the texts that earn loss."""

    def report(*rows, family=VERBATIM, **settings):
        codec = codec_of(family)
        found = prepare("demonstrations", list(rows), codec=codec, **settings)
        text = "".join(marked(codec, Demonstration(row["ids"], row["trained"])) for row in found["table"])
        return found | {"answers": re.findall(r"(?s)⟦(.*?)(?:<\|\w+\|>)?⟧", text)}

    return report


def corrected(first, last=None):
    return {"messages": [user("q"), assistant("wrong") | first, user("again"), assistant("right") | (last or {})]}


@pytest.mark.parametrize("key", [*LOSS_MARKS, *MASKS])
def test_an_answer_that_is_marked_as_not_learned_is_context_only(learned, key):
    for off, on in ((0, 1), (False, True), ("false", "1.0")):
        off, on = (on, off) if key in MASKS else (off, on)
        report = learned(corrected({key: off}, {key: on}))
        assert report["answers"] == ["right"] and "wrong" in report["rendered"] and "unread" not in report


def test_the_last_answer_may_be_the_one_that_is_not_learned(learned):
    report = learned(corrected({}, {"weight": 0}), corrected({"weight": 0}, {"weight": 0}), max_dropped_share=0.5)
    assert report["answers"] == ["wrong"] and report["dropped"] == {"having no answer that is learned": 1}


def test_only_the_completion_earns_loss(learned):
    *prompt, answer = corrected({})["messages"]
    assert learned({"prompt": prompt, "completion": [answer]})["answers"] == ["right"]
    assert learned({"prompt": prompt, "completion": "right"})["answers"] == ["right"]
    transcript = {"prompt": "\n\nHuman: q\n\nAssistant: wrong\n\nHuman: again\n\nAssistant:", "completion": " right"}
    assert learned(transcript, as_chat=True)["answers"] == ["right"]
    steps = [assistant("") | {"tool_calls": [CALL]}, {"role": "tool", "content": "06:10"}, answer]
    assert learned({"prompt": prompt, "completion": steps})["answers"] == ['tide({"port": "Oban"})', "right"]


def test_fields_that_trimtab_does_not_read_are_counted_and_named(learned):
    blocks = [{"type": "thinking", "thinking": "hm", "signature": "x"}, {"type": "text", "text": "a"}]
    rows = [corrected({"mood": "calm", "weight": 0.5}), corrected({"mood": "sad", "audio": None, "content": blocks})]
    report = learned(*rows, corrected({}))
    assert report["unread_fields"] == {"mood": 2, "weight": 1, "thinking.signature": 1}
    assert "2 of 3 rows have messages with fields that trimtab does not read: mood in 2" in report["warnings"]


def test_a_field_that_the_template_names_reaches_it(learned):
    family = Family(VERBATIM.template.replace("{{ m.content }}", "{{ m.tool_plan }}{{ m.content }}"), "<|end|>")
    report = learned(
        corrected({"tool_plan": "Look. ", "role_name": "x", "tool_calls": []}, {"function": "x"}), family=family
    )
    assert report["answers"] == ["Look. wrong", "right"]
    assert (report["unread_fields"], report["unrendered_fields"]) == ({"role_name": 1}, {"function": 1})


@pytest.mark.parametrize(
    ("name", "messages", "lost"),
    [
        ("Qwen2.5", [user("hm") | {"name": "Al"}, assistant("a") | {"thinking": "hm"}], {"name", "thinking"}),
        ("Qwen3", corrected({"thinking": "hm"})["messages"], set()),
        ("Qwen3", corrected({"thinking": "hm", "weight": 0})["messages"], {"thinking"}),
        ("DeepSeek-V3", [user("q"), assistant("<think>hm</think>a")], {"<think> in content"}),
        ("Llama 3.1", [user("q"), assistant("See.") | {"function_call": CALL}], {"assistant content"}),
        (
            "Mistral Nemo",
            [system("be"), {"role": "critic", "content": "q"}, user("q"), assistant("a")],
            {"critic content"},
        ),
        ("gpt-oss", [user("q"), assistant("") | {"tool_calls": [CALL] * 2}], {"tool_calls", "tool_calls.arguments"}),
    ],
)
def test_fields_that_the_template_leaves_out_are_counted_and_named(learned, name, messages, lost):
    report = learned({"messages": messages}, family=FAMILIES[name])
    assert report.get("unrendered_fields", {}) == dict.fromkeys(lost, 1)
    assert all(f"{field} in 1" in report["warnings"] for field in lost)


def test_the_ids_of_calls_are_named_but_draw_no_warning(learned):
    result = {"role": "tool", "tool_call_id": "c1", "content": {"high": "06:10"}}
    report = learned(
        {"messages": [user("q"), assistant("") | {"tool_calls": [CALL | {"id": "c1"}]}, result, assistant("a")]}
    )
    assert 'tool:{"high": "06:10"}' in report["rendered"] and "leaves out" not in report["warnings"]
    assert list(reading_lines(report))[-1].endswith("tool_call_id in 1, tool_calls.id in 1")


def test_turns_after_the_last_answer_are_counted(learned):
    assert learned({"messages": [user("q"), assistant("a"), user("thanks")]})["trailing"] == 1


def test_other_names_of_roles_are_understood_and_keep_the_prompts_id(learned):
    roles = ("prompter", "model", "tool_call", "tool_call", "function", "bot")
    texts = ("q", "See.", '{"name": "a"}', '{"name": "b"}', "r", "a")
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    assert learned({"messages": messages})["rendered"] == (
        "<|start|>user:q<|end|><|start|>assistant:⟦See.a({})b({})<|end|>⟧"
        "<|start|>tool:r<|end|><|start|>assistant:⟦a<|end|>⟧"
    )
    assert prompt_id(Reader({}).demonstration(Row("here", {"messages": messages}))[0]) == prompt_id(messages[:-1])


@pytest.mark.parametrize(
    ("message", "named"),
    [
        ({"content": "a"}, "messages[1] has no role"),
        ({"role": "assistant", "body": "a"}, "messages[1] has no content"),
        ({"role": ["assistant"], "content": "a"}, "messages[1].role is ['assistant']"),
        (assistant(7), "messages[1].content[0] is 7"),
        (assistant(["a", {"type": "image_url"}]), "messages[1].content[1] is a block of type 'image_url'"),
        (assistant([{"type": "text"}]), "messages[1].content[0] has no text"),
        (assistant("a") | {"weight": "heavy"}, "messages[1].weight is 'heavy'"),
        (assistant("a") | {"tool_calls": [CALL, {"function": {}}]}, "messages[1].tool_calls[1].function has no name"),
        (assistant("a") | {"function_call": CALL | {"arguments": "{"}}, "function_call[0].arguments is not valid JSON"),
    ],
)
def test_an_error_names_the_field(message, named):
    with pytest.raises(InputError, match=f"^here: .*{re.escape(named)}"):
        Reader({}).demonstration(Row("here", {"messages": [user("q"), message]}))
