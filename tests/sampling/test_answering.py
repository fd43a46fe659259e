"""What a user asks of a tuned model: whole prompts in, and whole answers out."""

import pytest

from trimtab.config.core import Generation
from trimtab.errors import InputError
from trimtab.models.policy_files import base_policy
from trimtab.sampling import answering as module
from trimtab.sampling.answering import answering
from trimtab.training.randomness import generator

TURN = [{"role": "user", "content": "the food"}]


def chat_policy(models, **generation):
    return base_policy(models("llama", "chat"), "{prompt}", Generation(max_new_tokens=4, **generation), "fp32")


def answers(policy, contents, **options):
    with answering(policy, generator(0), **options) as answer:
        return answer([policy.codec.prompt(content) for content in contents])


def test_a_chat_model_goes_on_until_it_ends_or_its_own_prompt_leaves_no_room(models):
    policy, longer = chat_policy(models), [{"role": "user", "content": "the food " * 4}]
    samples = answers(policy, [TURN, longer] * 16)
    ends = zip(samples.lengths(), samples.finished.tolist(), strict=True)
    assert {finished or length == policy.codec.context for length, finished in ends} == {True}
    assert samples.finished.any() and samples.mask.sum(1).max() > 60
    assert policy.generation.max_new_tokens == 4


def test_a_given_limit_holds_and_so_does_the_tuned_one_for_a_plain_text(models):
    assert answers(chat_policy(models), [TURN], max_new_tokens=7).mask.sum() == 7
    assert answers(chat_policy(models), ["the food"]).mask.sum() == 4


@pytest.mark.parametrize("first_round", [1, 2, 3, 5])
def test_rounds_give_the_answer_of_one_pass_even_with_a_stop_string_across_two(models, monkeypatch, first_round):
    policy = chat_policy(models)
    [ids] = answers(policy, [TURN], temperature=0).ids()
    spans = (policy.codec.spelled(ids[start : start + 2]) for start in range(12))
    policies = [policy, *(chat_policy(models, stop=(span,)) for span in spans if len(span) > 1)]
    wanted = [answers(each, [TURN], temperature=0).texts for each in policies]
    monkeypatch.setattr(module, "FIRST_ROUND", first_round)
    assert [answers(each, [TURN], temperature=0).texts for each in policies] == wanted
    assert len(set(map(tuple, wanted))) > 2


@pytest.mark.parametrize(
    ("content", "options"),
    [("we " * 95, {}), ([{"role": "user", "content": "we " * 200}], {}), (TURN, {"max_new_tokens": 95})],
)
def test_a_prompt_that_does_not_fit_is_refused_and_not_cut(models, content, options):
    with pytest.raises(InputError, match="reads only 96"):
        answers(chat_policy(models), [content], **options)
