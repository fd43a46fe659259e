import math
import random

import pytest

from trimtab.config.reading import read_config
from trimtab.data.sources import Sources
from trimtab.errors import InputError
from trimtab.scorers import matching, rules
from trimtab.scorers.base import Completions
from trimtab.stages.keys import Keys


def batch(*responses, **columns):
    rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
    return Completions([""] * len(responses), list(responses), columns=rows or None)


def test_a_regex_is_searched_for_in_the_whole_response(load):
    assert load(regex=r"^Answer: \d+$")(batch("Answer: 12", "Answer: x", "So\nAnswer: 1")).values == [1, 0, 0]
    assert load(regex="<think>.+</think>")(batch("<think>so</think>4", "4")).values == [1, 0]


def test_a_bad_regex_is_explained(load, monkeypatch):
    with pytest.raises(InputError, match="regex: not a regular expression"):
        load(regex="(")
    monkeypatch.setattr(rules, "SECONDS_A_RESPONSE", 0.05)
    with pytest.raises(InputError, match="nested repeats"):
        load(regex="^(a+)+$")(batch("a" * 60 + "b"))


@pytest.mark.parametrize(
    ("response", "right", "score"),
    [
        ("3 + 4 = 7.", 7, 1),
        ("7 + 1 = 8", 7, 0),
        ("It is 17", 7, 0),
        ("It is -7", 7, 0),
        ("It is 0.7", 7, 0),
        ("10-7", 7, 0),
        ("10-7", -7, 0),
        ("So...7", 7, 1),
        ("It costs $1,234.50!", 1234.5, 1),
        ("a loss of -$5", "-5", 1),
        ("about .5", "1/2", 1),
        ("0.00001", 1e-05, 1),
        ("7", 7.0, 1),
        ("1000", "1,000", 1),
        ("1/0", 0, 0),
        ("9" * 5000, 9, 0),
        ("9007199254740993", 9007199254740992, 0),
        ("", 0, 0),
        (r"\boxed{6}, no, \boxed{7}, in 2 steps", 7, 1),
        (r"\boxed{x = \frac{1}{2} \text{ cm}}", 0.5, 1),
        (r"\boxed{\sqrt{7}}", 7, 0),
        (r"\boxed{6, 7}", 7, 0),
        (r"\boxed{7", 7, 0),
        ("<answer>7</answer> of 9", 7, 1),
        ("Use <answer> tags: <answer>Paris</answer>", "paris", 1),
        ("#### 7\nQuestion 2", 7, 1),
        ("#### Step 1\nIt is 7", 7, 1),
        ("**Answer:** 7\nI took 2 steps", 7, 1),
        ("The answer is 7. I took 2 steps.", 7, 1),
        ("72", "48 + 24 = 72\n#### 72", 1),
        ("<think>7</think>8", 7, 0),
        ("<think>Answer: 8</think>7", 7, 1),
        ("<think>it must be 7", 7, 0),
        ("Let me see.\n**New  York**.", "new york", 1),
        ("Paris or Rome", "Rome", 0),
        ("The answer is (B).", "B", 1),
        ("C", "C++", 0),
        ("NYC", ["New York", "NYC"], 1),
        ("Answer: true", True, 1),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_final_answer_is_compared(load, response, right, score):
    assert load(answer="result")(batch(response, result=[right])).values == [score]


def test_no_response_is_right_for_two_answers(load):
    rng, scorer = random.Random(0), load(answer="result")
    forms = ["{}", "{},", "or {}", r"\boxed{{{}}}", "<answer>{}</answer>", "\n#### {}\n", "Answer: {}", "answer is {}."]
    right_for = []
    for _ in range(200):
        response = " ".join(rng.choice(forms).format(number) for number in rng.sample(range(10), 5))
        right_for.append(sum(scorer(batch(*[response] * 10, result=range(10))).values))
    assert max(right_for) == 1


def test_an_empty_cell_does_not_apply_and_a_missing_table_is_refused(load):
    scorer = load(answer="result")
    assert all(map(math.isnan, scorer(batch("1", "1", "1", result=[None, " ", math.nan])).values))
    with pytest.raises(InputError, match="needs the column 'result'"):
        scorer(batch("1"))


@pytest.mark.slow
def test_math_verify_accepts_equal_forms_and_survives_a_tower_of_powers(load, monkeypatch, caplog):
    scorer = load(answer="result", match="math")
    cases = [
        (r"So \boxed{\frac{\sqrt{2}}{2}}.", r"\frac{1}{\sqrt{2}}", 1),
        ("Answer: $(x+1)^2$", "x^2+2x+1", 1),
        ("Answer: 0.5", "1/2", 1),
        ("Hmm.\nShe has 7 apples.", 7, 1),
        (r"Answer: \sqrt{7}", 7, 0),
        (r"\boxed{6, 7, 8}", 7, 0),
        ("It is 7 or maybe 8", 7, 0),
        ("", 0, 0),
    ]
    responses, right, scores = zip(*cases, strict=True)
    assert scorer(batch(*responses, result=right)).values == list(scores)
    monkeypatch.setattr(matching, "SECONDS_AN_ANSWER", 1)
    assert scorer(batch(r"\boxed{9^{9^{9^{9^9}}}}", result=[7])).values == [0] and "counts as wrong" in caplog.text
    monkeypatch.undo()
    assert scorer(batch("7", result=[7])).values == [1]


def test_length_falls_from_its_limit_to_the_samplers(load):
    sampled = Completions([""] * 4, [""] * 4, ids=[[1] * count for count in (0, 4, 5, 8)], max_new_tokens=8)
    assert load(length=4)(sampled).values == [0, 0, -0.25, -1]
    assert load(length=8)(sampled).values == [0, 0, 0, 0]
    with pytest.raises(InputError, match="text from a file"):
        load(length=4)(batch("a"))


def test_a_sum_weighs_the_parts_that_apply_and_reports_them_raw(spec, context):
    inner = {"sum": {"digit": {"scorer": {"regex": r"\d"}, "weight": 2}}}
    summed = spec(sum={"correct": {"scorer": {"answer": "result"}}, "tidy": {"scorer": inner, "weight": 0.25}})
    scores = context.load(summed)(batch("7", "x", "7", result=[7, 7, None]))
    assert scores.values == [1.5, 0, 0.5]
    assert scores.parts["tidy"] == [2, 0, 2] and scores.parts["tidy/digit"] == [1, 0, 1]
    assert list(scores.parts) == summed.part_names()
    assert [leaf.needed_columns(context) for leaf in summed.leaves("").values()] == [{"result"}, set()]
    alone = context.load(spec(sum={"correct": {"scorer": {"answer": "result"}}}))
    assert math.isnan(alone(batch("7", result=[None])).values[0])


def test_a_fault_within_a_sum_is_named(project):
    project.scored_by({"sum": {"a": {"scorer": {"regex": "a"}, "wieght": 2}}})
    with pytest.raises(InputError, match=r"reward\.scorer\.sum\.a\.wieght is not a known key\. Did you mean weight"):
        read_config(project.file)
    project.scored_by({"sum": {"a": {"scorer": {"function": "absent.py:score"}}}})
    with pytest.raises(InputError, match="is no file"):
        Keys(read_config(project.file), Sources(project.folder, ""))


def test_a_key_holds_weights_but_no_time_limits(project):
    def hashed(*changes):
        config = read_config(project.file, [f"reward.scorer.sum.a.{change}" for change in changes])
        return Keys(config, Sources(project.folder, "")).hashed, config.written()

    project.scored_by({"sum": {"a": {"scorer": {"function": "scorers.py:vowels"}}}})
    (plain, written), (patient, written_patient) = hashed(), hashed("scorer.timeout=5")
    assert plain == patient != hashed("weight=2")[0]
    assert written != written_patient  # a cluster's steps get the setting
