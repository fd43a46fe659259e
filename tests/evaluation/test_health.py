"""The health checks on written-out responses, and bits per byte against exact answers."""

import math
import random

import pytest
import torch

from tests.tiny import PLAIN, sentence
from trimtab.config.core import Generation
from trimtab.data.codec import Codec
from trimtab.data.content import Prompt
from trimtab.data.examples import Example
from trimtab.evaluation.health import Health, faults_in, symptoms
from trimtab.evaluation.likelihood import text_loss
from trimtab.models.policy_files import base_policy

PROMPTS = [f"question {number}" for number in range(64)]


def varied(rng):
    return sentence(rng, PLAIN, 8)


def yes_or_no(rng):
    return rng.choice(["yes", "no"])


def faults(models, ours, theirs=varied, data=None, cut_off=(0, 0), **options):
    """Each of `ours`, `theirs` and `data` writes a response. `cut_off` has the two models' chances of that."""
    rng = random.Random(0)
    examples = [Example(prompt, data(rng), key) for key, prompt in enumerate(PROMPTS)] if data else []
    prompts, generation = [Prompt(prompt, []) for prompt in PROMPTS], Generation(max_new_tokens=40)
    health = Health(prompts, examples, Codec.load(models()), generation, 96, **options)
    one, other = (
        symptoms(PROMPTS, [write(rng) for _ in PROMPTS], [rng.random() < chance for _ in PROMPTS])
        for write, chance in zip((ours, theirs), cut_off, strict=True)
    )
    return " ".join(faults_in(health.signs(one, {"the champion": other})))


@pytest.mark.parametrize("loop", ["the soup was good " * 5, "!" * 20, "好吃" * 40, "a" * 90, "roo" * 8, "1, 2, " * 6])
def test_a_loop_is_found_in_any_script(models, loop):
    assert "repeats itself" in faults(models, lambda rng: f"{rng.choice(PLAIN)} {loop}")


def test_a_few_slips_do_not_hide_a_fixed_answer_and_a_lopsided_yes_or_no_passes(models):
    fixed, lopsided = iter(["it is good"] * 62 + ["bad", "so so"]), iter(["yes"] * 56 + ["no"] * 8)
    assert "same answer" in faults(models, lambda _: next(fixed))
    assert not faults(models, lambda _: next(lopsided))


def test_one_word_answers_pass_and_one_fixed_answer_does_not_unless_the_data_has_one(models):
    assert not faults(models, yes_or_no) and not faults(models, yes_or_no, data=yes_or_no)
    assert "same answer" in faults(models, lambda _: "yes")
    assert "same answer" in faults(models, lambda rng: f"the soup was good and we like it {rng.random()}", data=varied)
    assert "same answer" in faults(models, lambda _: "yes", yes_or_no, data=yes_or_no)
    assert not faults(models, lambda _: "yes", data=lambda _: "yes")


def test_reasoning_with_no_answer_is_empty(models):
    assert "are empty" in faults(models, lambda rng: f"<think>{varied(rng)}</think>\n")


def test_answers_need_not_end_if_they_never_did_unless_demonstrations_taught_it(models):
    assert "does not end" in faults(models, varied, cut_off=(0.8, 0.1))
    assert not faults(models, varied, cut_off=(0.8, 0.1), skip=["unfinished"])
    assert not faults(models, varied, cut_off=(0.8, 0.1), data=lambda rng: sentence(rng, PLAIN, 60))
    assert not faults(models, varied, cut_off=(1, 1), data=varied)
    assert "0.00 for the data's own" in faults(models, varied, cut_off=(1, 1), data=varied, imitates=True)


@pytest.mark.parametrize(("tokenizer", "window"), [("plain", 96), ("other", 96), ("plain", 8)])
def test_a_model_that_guesses_pays_the_log_of_its_vocabulary_for_every_token(models, tokenizer, window):
    policy = base_policy(models(tokenizer=tokenizer), "{prompt}", Generation(max_new_tokens=4), "fp32")
    policy.lm.get_output_embeddings().weight.data.zero_()
    texts = [" the soup was très good and the room was fine", " we"]
    rows, guessing = text_loss(policy, [Example("it", text, 0) for text in texts], window)
    bits = torch.tensor([(len(policy.codec.ids(text)) + 1) * math.log2(310) for text in texts]).double()
    torch.testing.assert_close(rows, bits / ((45 + 2) / 2), rtol=1e-5, atol=0)
    assert guessing == pytest.approx(rows.mean().item(), rel=1e-5)


def test_responses_to_the_empty_prompt_must_differ_but_those_to_one_question_need_not():
    empty, asked = (symptoms([prompt] * 8, ["It is great."] * 8, [False] * 8)["alike"] for prompt in ("", "Is it?"))
    assert (empty.mean(), asked.mean()) == (1, 0)


def test_reasoning_that_a_template_leaves_out_earns_no_bytes(models):
    policy = base_policy(models("llama", "chat"), "{prompt}", Generation(max_new_tokens=4), "fp32")
    asked, answer = [{"role": "user", "content": "it"}], {"role": "assistant", "content": "the soup"}
    plain, reasoned = (
        text_loss(policy, [Example(asked, answer | more, 0)], 96).rows
        for more in ({}, {"reasoning_content": "so " * 50})
    )
    assert plain == reasoned
