"""The answer checker, with its default settings, on answers in the forms that models write."""

import json
import math
import random

import pytest

from trimtab.scorers import matching
from trimtab.scorers.answer import AnswerSpec
from trimtab.scorers.base import Completions

RIGHT = [
    ("Final Answer: **41**", 41),
    ("**Final Answer:**\n\n41", 41),
    ("### Final Answer\n41 pears, in 2 bags", 41),
    ("#### Final answer: 41", 41),
    ("Answer: 41.", 41),
    ("Answer: 4.1", "\uff14\uff0e\uff11"),
    ("<solution>41</solution>", 41),
    ("Step 2: find the answer\nAdd 40 and 1.\nSo 41", 41),
    ("The answer is negative 3.", -3),
    ("The answer is (B) Paris", "B"),
    ("So she has 40 + 1 = <<40+1=41>>41 pears.\nA: 41", 41),
    ("The answer is 72, since 3 crates hold 24 each.", 72),
    ("The answer is 72 because 72 / 3 = 24.", 72),
    ("Answer: 72 (3 crates of 24)", 72),
    ("Answer: 72 (48 + 24)", 72),
    ("Answer: 72 clips in 2 months", 72),
    ("Answer: 3 crates of 24 make 72", 72),
    ("Answer: 3 crates x 24 cans = 72 cans", 72),
    ("Answer: First add 3 and 4. That gives 7.", 7),
    ("The answer is 7, not 8.", 7),
    ("Answer: 5\nNo, wait. The answer is 7.", 7),
    ("The answer is 7. I hope that this answer is helpful.", 7),
    ("The final answer is $7$. I hope it is correct.", 7),
    ("She pays $5 for tea and $13 for cake, so $18 a day.", 18),
    ("She pays $5 + $13 = $18", 18),
    ("Therefore, she makes **$1,800** every day.", 1800),
    ("Therefore, she makes \\(\\$18\\) every day.", 18),
    ("In all:\n- 18 eggs", 18),
    ("It's 18, isn't it?", 18),
    ("It is a 12-hour trip.", 12),
    ("It is 5 m long.", 5),
    ("It is 5km away.", 5),
    ("She earns $57,500/year.", 57500),
    ("Answer: She sold 72 clips in 2 months.", 72),
    ("Answer: There are 3 crates, so she has 72.", 72),
    ("He came 3rd.", 3),
    ("It costs €40.", 40),
    ("That is 1.5 million people.", 1500000),
    ("That is 25 percent.", "25\\%"),
    ("It takes 2 1/2 hours.", 2.5),
    ("It takes 2½ hours.", 2.5),
    ("Answer: 18", "18 dollars"),
    ("We meet at 4:30 p.m.", "4:30 \\text{ p.m.}"),
    ("The answer is \\sqrt{5}", "\\sqrt5"),
    ("The answer is 2√5.", "\\sqrt{20}"),
    ("The answer is 2*sqrt(5)", "\\sqrt{20}"),
    ("The answer is 3pi/2", "\\frac{3\\pi}{2}"),
    ("The answer is x**2 + 1", "1+x^2"),
    ("The answer is a + b", "b+a"),
    ("The answer is (3, -4).", "(3,-4)"),
    ("The answer is:\n\\[\n\\frac{1}{2}\n\\]", 0.5),
    ("So the roots are $x = 1$ and $x = 2$.", "1,2"),
    ("So the roots are $\\boxed{2}$ and $\\boxed{1}$.", "1, 2"),
    ("$\\boxed{7}$\n\n$\\boxed{7}$", 7),
    ("$\\boxed 7$", 7),
    ("\\boxed{\\boxed{7}}", 7),
    ("\\boxed{2 \\frac{1}{3}}", "2\\frac{1}{3}"),
    ("\\boxed{\\dfrac{7}{3}}", "2\\frac13"),
    ("\\boxed{-\\frac{7}{3}}", "-2\\frac{1}{3}"),
    ("\\boxed{0.333333}", "\\frac{1}{3}"),
    ("\\boxed{48}", "48^\\circ"),
    ("\\boxed{48^{\\circ}}", 48),
    ("\\boxed{6}", "\\$6"),
    ("\\boxed{6.5}", "6.5\\%"),
    ("\\boxed{25\\%}", 0.25),
    ("\\boxed{50625}", "50,\\!625"),
    ("\\boxed{10\\,000}", "10{,}000"),
    ("\\boxed{3 \\times 10^{5}}", 300000),
    ("\\boxed{2^{10}}", 1024),
    ("\\boxed{15}", "15\\mbox{ cm}^2"),
    ("\\boxed{15 \\text{ square feet}}", "15\\text{ ft}^2"),
    ("\\boxed{\\text{15 apples}}", 15),
    ("\\boxed{5 \\, \\text{m}}", 5),
    ("\\boxed{\\textbf{(C)}}", "\\text{C}"),
    ("\\boxed{\\text{East}}", "\\text{east}"),
    ("\\boxed{1011}", "1011_2"),
    ("\\boxed{5}", "x=5"),
    ("\\boxed{y = 3 + 2x}", "y=2x+3"),
    ("\\boxed{c + b + a}", "a+b+c"),
    ("\\boxed{x \\le 3}", "(-\\infty, 3]"),
    ("\\boxed{\\left( 3, \\frac{\\pi}{2} \\right)}", "(3,\\pi/2)"),
    ("\\boxed{\\begin{pmatrix} 0.5 \\\\ 2 \\end{pmatrix}}", "\\begin{pmatrix} 1/2 \\\\ 2 \\end{pmatrix}"),
    ("\\boxed{-5i + 6}", "6 - 5i"),
    ("\\boxed{10^{400}}", "100^{200}"),
    ("The answer is Paris. It lies on the Seine.", "Paris"),
    ("Answer: St. Louis", "St. Louis"),
    ("Answer: Apollo 11", "Apollo 11"),
    ("7", {"style": "rule", "ground_truth": "7"}),
]
WRONG = [
    ("The answer is \\sqrt{5}", 5),
    ("The answer is 2\\sqrt{5}", 2),
    ("The answer is √5", 5),
    ("So it is sqrt(5).", 5),
    ("So it is 5\\pi.", 5),
    ("So it is 5 pi.", 5),
    ("So it is 5x.", 5),
    ("So it is x^2.", 2),
    ("So it is 5².", 5),
    ("So it is 5 squared.", 5),
    ("So it is 5 million.", 5),
    ("So it is 2 1/3.", "1/3"),
    ("So it is 2 1/3.", 1),
    ("So it is 4:30.", 30),
    ("So it is \N{EN DASH}5.", 5),
    ("So x > 5.", 5),
    ("So $x \\neq 5$.", 5),
    ("It is not 7.", 7),
    ("Answer: more than 7", 7),
    ("Answer: 7 or more", 7),
    ("Answer: 7 to 8", 7),
    ("Answer: 7 and a half", 7),
    ("Answer: 7 hours and 30 minutes", 7),
    ("Answer: the square root of 7", 7),
    ("Answer:\n1. Add the apples", 1),
    ("The answer is not 7.", 7),
    ("It is 7 or maybe 8", 8),
    ("Answer: 7 or 8", 7),
    ("Answer: 7 apples or 8 apples", 7),
    ("Answer: 6, 7, 8", 8),
    ("Answer: 3 + 4", 4),
    ("Answer: 3 + 4", 7),
    ("Answer: 3 \\times 4", 12),
    ("The answer is 72, since 3 crates hold 24 each.", 24),
    ("The answer is 7.\nFinal answer: there is none", 7),
    ("\\boxed{6} or \\boxed{7}", 7),
    ("\\boxed{x = 6 \\text{ or } x = 7}", 7),
    ("\\boxed{x=6,x=7}", 7),
    ("\\boxed{7} \\boxed{", 7),
    ("\\boxed{\\frac{21}{3}}", "2\\frac{1}{3}"),
    ("\\boxed{2\\frac{1}{3}}", 7),
    ("\\boxed{5!}", 5),
    ("\\boxed{5 6}", 11),
    ("\\boxed{1 000}", 0),
    ("\\boxed{\\pm 2}", 2),
    ("\\boxed{4t}", 4),
    ("\\boxed{4}", "4t"),
    ("\\boxed{3}", "3\\mathrm{i}"),
    ("\\boxed{0.33}", "\\frac{1}{3}"),
    ("\\boxed{0.0000002}", "0.0000001"),
    ("\\boxed{0.0}", "\\frac{1}{10^7}"),
    ("\\boxed{\\frac{1}{2^{98}}}", "\\frac{1}{2^{99}}"),
    ("\\boxed{1011_3}", "1011_2"),
    ("\\boxed{2:15}", "4:30"),
    ("\\boxed{4:30 \\text{ a.m.}}", "4:30 \\text{ p.m.}"),
    ("\\boxed{5 \\text{ m}}", "5 \\text{ mm}"),
    ("\\boxed{(2, 1)}", "(1, 2)"),
    ("\\boxed{[1, 2)}", "[1, 2]"),
    ("\\boxed{silent}", "listen"),
    ("Answer: 3 days", "3 hours"),
    ("Answer: 4 June", "4 July"),
    ("Answer: 11", "Apollo 11"),
    ("Answer: Route 11", "Answer: Apollo 11"),
    ("Total - 24", -24),
]


def grade(response, right, prompt="", **settings):
    scorer = AnswerSpec(answer="result", **settings).load(None)
    return scorer(Completions([prompt], [response], columns=[{"result": right}])).values[0]


def test_right_answers_earn_1():
    assert [case for case in RIGHT if grade(*case) != 1] == []


@pytest.mark.parametrize("match", ["math", "exact"])
def test_wrong_answers_earn_0(match):
    assert [case for case in WRONG if grade(*case, match=match) != 0] == []


@pytest.mark.parametrize(
    ("question", "right"), [("7 + 5", 12), ("2^{5}", 32), ("84/2", 42), ("6/8", "3/4"), ("(x+1)^2", "x^2+2x+1")]
)
def test_repeating_the_question_is_no_answer(question, right):
    prompt = [{"role": "user", "content": f"What is ${question}$?"}]
    assert grade(f"\\boxed{{{question}}}", right, prompt) == grade(question, right, prompt) == 0
    assert grade(f"{question} = {right}", right, prompt) == 1


def test_exact_compares_numbers_but_no_other_expressions():
    assert grade("\\boxed{\\frac{7}{3}}", "2\\frac{1}{3}", match="exact") == 1
    assert grade("\\boxed{x + 1}", "x+1", match="exact") == 1
    assert grade("\\boxed{1 + x}", "x+1", match="exact") == 0


def test_numbers_need_no_worker_and_an_expression_needs_one_call(monkeypatch):
    calls = []
    monkeypatch.setattr(matching.shared_worker, "call", lambda *call, **_: calls.append(call) or True)
    assert [grade("A: 41", 41), grade("A: 40", 41)] == [1, 0] and not calls
    assert grade("A: 1 + q", "q+1") == grade("Answer: 1 + q", "q+1") == 1 and len(calls) == 1


def test_any_text_gets_a_grade():
    pieces = [
        *"$\\{}()[]^_=,.%-/ \n1",
        "\\boxed",
        "\\text{",
        "\\frac",
        "Answer:",
        "####",
        " or ",
        "**",
        "<answer>",
        "e9",
    ]
    rng = random.Random(0)
    texts = ["".join(rng.choices(pieces, k=rng.randrange(12))) for _ in range(2000)]
    grades = [grade(response, right, match="exact") for response, right in zip(texts, reversed(texts), strict=True)]
    assert {each for each in grades if not math.isnan(each)} <= {0, 1}


@pytest.mark.parametrize("name", ["gsm8k", "math"])
def test_it_agrees_with_the_marks_of_real_outputs(shared, name):
    rows = list(map(json.loads, (shared / f"data/answers/{name}-outputs.jsonl").read_text().splitlines()))
    disputed = [row for row in rows if grade(row["response"], row["answer"], row["prompt"]) != row["right"]]
    assert len(disputed) <= len(rows) / 100
    # The source's checker could not read this answer, and marked a right response wrong.
    assert {row["answer"] for row in disputed if not row["right"]} <= {"10{,}000"}
