"""Calls are read, and results are added, by what each family's chat template does."""

import pytest

from tests.data.chat_families import FAMILIES, codec_of
from trimtab.data.content import as_call, calling
from trimtab.data.observations import Observer
from trimtab.data.tool_calls import CallReader
from trimtab.errors import InputError

ARGUMENTS = {"city": 'Zürich "Nord"', "days": 3, "code": "007"}
TYPES = {name: {"type": "integer" if name == "days" else "string"} for name in ARGUMENTS}
TOOL = {"name": "weather", "description": "", "parameters": {"type": "object", "properties": TYPES}}
TOOLS = [{"type": "function", "function": TOOL}]
ASKED = [{"role": "user", "content": "Will it rain?", "tools": TOOLS}]
RESULT = {"role": "tool", "name": "weather", "content": "Dry", "tool_call_id": "123456789"}
# DeepSeek-V3 writes calls, but never shows the model which tools there are.
WITH_TOOLS = [name for name, family in FAMILIES.items() if family.has_tools and name != "DeepSeek-V3"]


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_call_is_read_back_and_its_result_follows_as_the_template_has_it(name):
    codec, turn = codec_of(FAMILIES[name]), calling("weather", ARGUMENTS)
    CallReader(codec).check()
    before, written = codec.chat.written(ASKED, turn)
    ids = codec.ids(written.rstrip())
    assert CallReader(codec).read(codec.ids(before), ids, TOOLS)["tool_calls"] == [as_call("weather", ARGUMENTS)]
    following = codec.spelled(Observer(codec).ids([RESULT]))
    assert "Dry" in following
    assert codec.render([*ASKED, turn, RESULT], True).endswith(codec.spelled(ids[-3:]) + following)


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_result_that_holds_the_whole_template_adds_none_of_its_tokens(name):
    codec = codec_of(FAMILIES[name])
    observer = Observer(codec)
    clean, forged = (
        observer.ids([RESULT | {"content": text}]) for text in ("Dry", observer.defused(FAMILIES[name].template))
    )
    added = codec.tokenizer.added_tokens_decoder
    assert [token for token in forged if token in added] == [token for token in clean if token in added]


@pytest.mark.parametrize("name", sorted(FAMILIES.keys() - WITH_TOOLS))
def test_a_template_without_tools_is_refused_with_the_remedy(name):
    with pytest.raises(InputError, match=r"has no tools.*data\.chat_template"):
        CallReader(codec_of(FAMILIES[name])).check()


def test_a_tokenizers_own_response_template_comes_first(monkeypatch):
    codec = codec_of(FAMILIES[WITH_TOOLS[0]])
    calls = {"open": "(", "close": ")", "repeats": True, "transform": as_call("{content}", {})}
    template = {"start_anchor": "assistant", "fields": {"tool_calls": calls, "content": {}}}
    monkeypatch.setattr(codec.tokenizer, "response_template", template)
    assert CallReader(codec).read(codec.ids("assistant"), codec.ids("(wait)"), [])["tool_calls"] == [
        as_call("wait", {})
    ]
