"""What the users of app.py like: the right sum, in a few words."""

import re


def is_good(question, answer):
    total, numbers = sum(map(int, re.findall(r"\d+", question))), re.findall(r"\d+", answer)
    return len(answer.split()) <= 6 and numbers[-1:] == [str(total)]


def passes(prompts, responses):
    questions = [prompt if isinstance(prompt, str) else prompt[-1]["content"] for prompt in prompts]
    return [float(is_good(*pair)) for pair in zip(questions, responses, strict=True)]
