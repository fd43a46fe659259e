"""The checkers that both sides train on. Each takes an answer and its row."""

import re


def plain_words(answer: str, row: dict) -> float:
    """The share of its words that have at most five letters. It favours no length."""
    words = re.findall(r"\w+", answer)
    return sum(len(word) <= 5 for word in words) / max(1, len(words))


def ends_with_the_result(answer: str, row: dict) -> float:
    return float(re.findall(r"\d+", answer)[-1:] == [str(row["result"])])


CHECKERS = {"grpo": plain_words, "agent": ends_with_the_result}
MOST_TURNS = 3
