"""A long chat prompt loses whole turns and keeps its system turn. An answer that was cut gets no end token."""

import random
import re

import pytest

from tests.data.samples import assistant, system, user
from tests.tiny import PLAIN, sentence
from trimtab.data.shortening import shortened
from trimtab.data.turns import encode_turn
from trimtab.models.reward import RewardModel
from trimtab.scorers.base import Completions
from trimtab.scorers.neural import CausalScorer

OPENING = "<|start|>system\nbe good<|end|><|start|>user\n"


def turns_in(text):
    return re.findall(r"<\|start\|>(\w+)\n(.*?)<\|end\|>", text)


def dialogue(rng, exchanges, longest=6):
    turns = [say(sentence(rng, PLAIN, rng.randrange(1, longest))) for say in (user, assistant) * exchanges]
    return [system("be good"), *turns[:-1]]


def test_a_prompt_keeps_its_system_turn_and_as_many_last_turns_as_fit(chat_codec):
    rng = random.Random(0)
    for _ in range(40):
        prompt, limit = dialogue(rng, rng.randrange(1, 8)), rng.randrange(55, 96)
        ids = chat_codec.prompt(prompt, limit).ids
        whole = (chat_codec.encode([prompt[0], *prompt[start:]]) for start in range(1, len(prompt), 2))
        assert ids == next(each for each in whole if len(each) <= limit)


def test_one_long_turn_loses_its_start_and_keeps_its_role(chat_codec):
    question = sentence(random.Random(0), PLAIN, 200)
    ids = chat_codec.prompt([system("be good"), user(question)], 60).ids
    [first, (role, text)] = turns_in(chat_codec.spelled(ids))
    assert (first, role) == (("system", "be good"), "user") and question.endswith(text) and 57 <= len(ids) <= 60


def test_tools_stay_when_the_first_turn_goes(chat_codec):
    prompt = [user("soup " * 50) | {"tools": [{"name": "hammer"}]}, assistant("good"), user("we")]
    assert shortened(chat_codec, prompt, 30) == [user("we") | {"tools": [{"name": "hammer"}]}]


@pytest.mark.parametrize("kind", ["prompts", "preferences", "policy", "feedback", "demonstrations", "texts"])
@pytest.mark.parametrize(
    "prompt", [dialogue(random.Random(1), 9), [system("be good"), user("the soup " * 80)]], ids="ab"
)
def test_every_kind_of_data_is_cut_so(prepare, chat_codec, kind, prompt):
    answers = {"chosen": "it was good " * 30, "rejected": "it was bad"}
    cells = {"prompts": {}, "demonstrations": {"response": "good"}, "texts": {"response": "good"}}.get(kind, answers)
    key, policy_data = ("preferences", "preferences") if kind == "policy" else (kind, None)
    settings = {"policy_data": policy_data, "max_length": 94, "validation_share": 1e-9}
    report = prepare(key, [{"prompt": prompt} | cells], codec=chat_codec, **settings)
    assert report["truncated"] == report["rows"]
    for row in report["table"]:
        ids = row["shared"] + row["tails"][0] if "shared" in row else row.get("ids") or row["input_ids"]
        assert len(ids) <= 94 and chat_codec.spelled(ids).startswith(OPENING)


def test_a_reward_model_reads_a_long_dialogue_from_its_system_turn(chat_codec):
    ids = chat_codec.scored_within_context(dialogue(random.Random(1), 9), "fine")
    text = chat_codec.spelled(ids)
    assert len(ids) <= chat_codec.context and text.startswith(OPENING) and text.endswith("assistant\nfine<|end|>")


@pytest.mark.parametrize("prefill", [[], [assistant("it was")]])
def test_an_answer_that_was_cut_gets_no_end_token(chat_codec, prefill):
    prompt = [user("we"), *prefill]
    cut = "<|start|>user\nwe<|end|><|start|>assistant\n" + "it was" * len(prefill) + " very"
    for is_finished, text in ((False, cut), (True, f"{cut}<|end|>")):
        turn = encode_turn(chat_codec, prompt, " very", is_finished)
        assert chat_codec.spelled(chat_codec.scored_ids(prompt, " very", is_finished)) == text
        assert chat_codec.spelled(turn.prompt + turn.response) == text and turn.prompt == chat_codec.encode(prompt)


def test_labels_say_which_samples_were_cut(prepare, chat_codec):
    row = {"prompt": [user("we")], "responses": ["good", "bad"], "best": [0], "finished": [False, True]}
    [stored] = prepare("preferences", [row | {"labelled_by": "model"}], codec=chat_codec)["table"]
    assert list(map(chat_codec.spelled, stored["tails"])) == ["good", "bad<|end|>"]


def test_a_reward_model_can_tell_a_cut_answer_from_a_finished_one(models):
    scorer = CausalScorer(RewardModel.new(models("llama", "chat"), "{prompt}", "fp32", 0))
    scorer.model.codec.tokenizer.pad_token = "<|start|>"  # an end token that also pads is never read
    cut, finished = scorer(Completions([[user("we")]] * 2, ["good"] * 2, finished=[False, True])).values
    assert cut != pytest.approx(finished)
