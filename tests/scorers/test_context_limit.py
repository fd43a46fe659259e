"""A scorer's model cannot read a text that is longer than its context."""

import math

import pytest

from tests.scorers.test_encoder_rewards import save_encoder
from trimtab.models.reward import RewardModel
from trimtab.scorers.base import Completions
from trimtab.scorers.context_limit import ContextLimit
from trimtab.scorers.neural import CausalScorer, EncoderScorer

LONG = "we and the staff " * 60


@pytest.fixture(params=["classifier", "similarity", "causal", "chat", "encoder"])
def kind(request):
    return request.param


@pytest.fixture
def scorer(kind, models, load, tmp_path):
    if kind == "encoder":
        return EncoderScorer(RewardModel.new(save_encoder(tmp_path, "bert"), "{prompt}", "fp32", 0))
    if kind in ("causal", "chat"):
        folder = models("llama", "chat") if kind == "chat" else models()
        return CausalScorer(RewardModel.new(folder, "{prompt}", "fp32", 0, as_chat=kind == "chat"))
    settings = {"label": "yes"} if kind == "classifier" else {"review": "good"}
    return load(**{kind: str(models("bert", labels="no+yes"))}, **settings)


def test_a_cut_is_reported_and_a_sample_that_is_not_read_whole_has_no_score(scorer, caplog):
    prompts, responses = ["we ", LONG, LONG, "we "], ["good", "good", "bad", f"bad {LONG} good"]
    scores = scorer(Completions(prompts, responses, ids=[[1]] * 4))
    assert list(map(math.isnan, scores.values)) == [False, False, False, True] and scores.unread == {3}
    assert scores.values[1] != scores.values[2]
    assert "2 of 4 texts so far lost their start" in caplog.text and "1 of 4 texts so far got no score" in caplog.text
    assert all(map(math.isfinite, scorer(Completions(prompts, responses)).values)), "text from a file"


def test_it_warns_as_the_count_gains_a_digit(caplog):
    limit = ContextLimit("classifier", 4)
    for length in [4] + [5] * 12:
        limit.scores(Completions(["p"], ["r"]), [0.0], [length], [1])
    assert [message.split(" so ")[1] for message in caplog.messages] == ["1 of 2 texts", "10 of 11 texts"]
