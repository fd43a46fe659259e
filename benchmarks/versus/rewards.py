"""The checkers that both sides train on. Each takes an answer and its row."""

import re


def speaks_to_the_reader(answer: str, row: dict) -> float:
    """The share of its sentences that say "you". It favours no length."""
    sentences = re.findall(r"[^.!?\n]*\w[^.!?\n]*", answer.lower())
    return sum(bool(re.search(r"\byou", each)) for each in sentences) / max(1, len(sentences))


def ends_with_the_result(answer: str, row: dict) -> float:
    return float(re.findall(r"\d+", answer)[-1:] == [str(row["result"])])


CHECKERS = {"grpo": speaks_to_the_reader, "agent": ends_with_the_result}
MOST_TURNS = 3
