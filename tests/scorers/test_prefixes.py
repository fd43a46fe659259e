import math

import pytest

from tests.learners import scores_of
from trimtab.data.codec import Codec
from trimtab.errors import InputError
from trimtab.models.reward import RewardModel
from trimtab.scorers import neural
from trimtab.scorers.base import from_function
from trimtab.scorers.prefixes import PrefixScorer, Text, differences

TEXTS = ["the food was good.", "naïve café 🍰 好", "it"]


def causal(folder):
    return neural.CausalScorer(RewardModel.new(folder, "{prompt}", "fp32", 0))


def texts_of(codec, prompt):
    return [Text(prompt, f" {text}", codec.continuation(prompt, f" {text}")) for text in TEXTS]


@pytest.fixture(params=["causal", "other tokenizer", "bidirectional", "function"])
def scorer(request, models):
    if request.param == "bidirectional":
        return neural.load_classifier(models("bert", labels="no+yes"), 1, "{prompt}", "fp32")
    if request.param == "function":
        return from_function(lambda xs, ys: [math.sqrt(len(x + y)) for x, y in zip(xs, ys, strict=True)])
    return causal(models(tokenizer="other" if request.param == "other tokenizer" else "plain"))


def test_the_offset_and_the_rewards_add_up_to_the_whole_score(models, scorer):
    codec = Codec.load(models())
    prefixes, texts = PrefixScorer(scorer, codec), texts_of(codec, "")
    offset = prefixes.offset()
    for text, scores in zip(texts, prefixes.prefixes(texts), strict=True):
        rewards = differences([offset, *scores])
        assert len(rewards) == len(text.ids)
        assert offset + sum(rewards) == pytest.approx(scores_of(scorer, [""], [text.response])[0], abs=1e-5)


def test_the_offset_is_the_mean_score_of_the_vocabulary(models, scorer):
    codec = Codec.load(models())
    pieces = [codec.tokenizer.decode([token], skip_special_tokens=True) for token in range(1, 310)]
    assert PrefixScorer(scorer, codec).offset() == pytest.approx(
        sum(scores_of(scorer, [""] * 309, pieces)) / 309, abs=1e-5
    )


@pytest.mark.parametrize("prompt", ["", "we"])
@pytest.mark.parametrize(("architecture", "tokenizer"), [("gpt2", "plain"), ("llama", "chat")])
def test_one_pass_equals_scoring_each_prefix(models, prompt, architecture, tokenizer):
    scorer = causal(models(architecture, tokenizer))
    codec, passes = scorer.model.codec, []
    texts = texts_of(codec, prompt)
    apart = PrefixScorer(lambda batch: scorer(batch), codec).prefixes(texts)
    scorer.model.register_forward_hook(lambda _, arguments, __: passes.append(len(arguments[0])))
    for found, wanted in zip(PrefixScorer(scorer, codec).prefixes(texts), apart, strict=True):
        assert found == pytest.approx(wanted, abs=1e-5, nan_ok=True)
    assert passes == [len(texts)]


def test_a_character_is_paid_for_by_the_token_that_completes_it(models):
    codec, asked = Codec.load(models()), []

    def length(prompts, responses):
        asked.extend(responses)
        return [float(len(response)) for response in responses]

    text = Text("", "a🍰b", codec.continuation("", "a🍰b"))
    assert differences([0, *PrefixScorer(from_function(length), codec).prefixes([text, text])[0]]) == [1, 0, 0, 0, 1, 1]
    assert sorted(asked) == ["a", "a🍰", "a🍰b"], "each prefix is scored once"


def test_a_vocabulary_of_the_same_size_is_not_taken_for_the_same(models):
    scorer, codec = causal(models(tokenizer="other")), Codec.load(models())
    assert len(codec.tokenizer) == len(scorer.model.codec.tokenizer)
    text = texts_of(codec, "")[0]
    starts = [codec.decode("", text.ids[: count + 1]) for count in range(len(text.ids))]
    assert PrefixScorer(scorer, codec).prefixes([text])[0] == pytest.approx(
        scores_of(scorer, [""] * len(starts), starts), abs=1e-5
    )


def test_a_text_without_a_score_is_refused(models):
    scorer = PrefixScorer(from_function(lambda _, responses: [math.nan] * len(responses)), Codec.load(models()))
    with pytest.raises(InputError, match="no score for ' was'"):
        scorer.whole([Text("it", " was", [5])])
