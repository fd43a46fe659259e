"""The working examples that `trimtab init` writes. Their configs lie in starter/, and their small data is made here."""

import json
import operator
import random
from calendar import month_name
from collections.abc import Iterator
from importlib.resources import files
from itertools import pairwise, product
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from trimtab.data.content import as_call
from trimtab.errors import InputError

CONFIG = "trimtab.yaml"

Rows = list[dict[str, Any]]

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
THINGS = ("apples", "books", "coins", "nails", "stamps", "tickets")
WORD_PROBLEMS = {
    "A shop has {a} {things} and gets {b} more. How many has it now?": "+",
    "One box holds {a} {things} and another holds {b}. How many are there in both?": "+",
    "There are {a} boxes with {b} {things} in each. How many {things} is that?": "*",
    "A factory makes {a} {things} a day. How many does it make in {b} days?": "*",
}
TOPICS = """astronomy baking bees bicycles bridges chess climate coffee compost databases democracy dinosaurs
earthquakes electricity exercise gardening glaciers gravity inflation jazz knitting languages libraries magnets maps
meditation mountains novels nutrition oceans painting photography poetry pottery recycling rivers robots sailing sleep
swimming taxes tea trains vaccines volcanoes weather whales woodworking""".split()  # noqa: SIM905
REQUESTS = (
    *("Explain {} to a child.", "Tell me a fact about {}.", "Why should I care about {}?", "Write a line about {}."),
    *("What is a common myth about {}?", "How do I start learning about {}?", "Describe {} in one sentence."),
    *("Suggest a title for a talk on {}.", "What is the history of {}?", "Ask me a quiz question on {}."),
    *("What is hard about {}?", "Name three words to do with {}.", "Write a slogan for {}.", "Who studies {}?"),
    *("What will {} be like in the future?", "Give me one tip about {}."),
)
CALCULATOR = {
    "name": "calculator",
    "description": "Do arithmetic.",
    "parameters": {
        "type": "object",
        "properties": {"expression": {"type": "string", "description": "Numbers with + - * /"}},
        "required": ["expression"],
    },
    "return": {"type": "string"},
}


def write_recipe(recipe: str, folder: Path) -> list[str]:
    """Write a recipe's files, and return their names. Nothing is overwritten."""
    starter = files("trimtab").joinpath("starter", recipe)
    contents = {file.name: file.read_text("utf-8") for file in starter.iterdir() if file.is_file()}
    makers = {"chat": _chat, "verifier": _sums, "agent": _problems, "flywheel": _thumbs, "distill": _requests}
    for name, rows in makers.get(recipe, dict)().items():
        contents[name] = "".join(json.dumps(row) + "\n" for row in rows)
    if taken := [name for name in contents if (folder / name).exists()]:
        raise InputError(f"{folder / taken[0]} exists already, and is left as it is. Name another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in contents.items():
            (folder / name).write_text(text, "utf-8")
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}. Name another folder.") from error
    return sorted(contents)


def _sums() -> dict[str, Rows]:
    pairs = product(range(1, 21), repeat=2)
    return {"sums.jsonl": [{"prompt": [_turn("user", f"What is {a} + {b}?")], "result": a + b} for a, b in pairs]}


def _thumbs() -> dict[str, Rows]:
    """Feedback from before the application logged traces, and a suite of other questions."""
    rng, feedback = random.Random(0), []
    pairs = rng.sample(list(product(range(1, 41), repeat=2)), 224)
    for number, (a, b) in enumerate(pairs[:160]):
        answer = f"{a} + {b} = {a + b}" if number % 2 else "To find the answer, we need to add the two numbers."
        feedback.append({"prompt": f"What is {a} + {b}?", "completion": answer, "label": bool(number % 2)})
    return {"feedback.jsonl": feedback, "suite.jsonl": [{"prompt": f"What is {a} + {b}?"} for a, b in pairs[160:]]}


def _requests() -> dict[str, Rows]:
    return {"requests.jsonl": [{"prompt": text.format(topic)} for text in REQUESTS for topic in TOPICS]}


def _problems() -> dict[str, Rows]:
    """The demonstrations name their operation. The problems, whose numbers are too large to guess, only imply it."""
    rng, demonstrations, problems = random.Random(0), [], []
    for sign, word in [("+", "plus"), ("-", "minus"), ("*", "times")] * 16:
        a, b = rng.randrange(1000, 10_000), rng.randrange(100, 1000)
        call = as_call("calculator", {"expression": f"{a}{sign}{b}"})
        result = OPERATIONS[sign](a, b)
        messages: Rows = [
            _turn("user", f"What is {a} {word} {b}?"),
            {"role": "assistant", "content": "", "tool_calls": [call]},
            _turn("tool", str(result)),
            _turn("assistant", f"It is {result}."),
        ]
        demonstrations.append({"messages": messages, "tools": [{"type": "function", "function": CALCULATOR}]})
    for text, sign in [*WORD_PROBLEMS.items()] * 300:
        a, b = rng.randrange(1000, 10_000), rng.randrange(100, 1000)
        problems.append({"prompt": text.format(a=a, b=b, things=rng.choice(THINGS)), "result": OPERATIONS[sign](a, b)})
    return {"demonstrations.jsonl": demonstrations, "problems.jsonl": problems}


def _chat() -> dict[str, Rows]:
    """The demonstrations answer in a sentence and in a word alike. The preferences favour the sentence."""
    demonstrations, preferences = [], []
    for number, (question, sentence, word) in enumerate(_facts()):
        asked = [_turn("user", question)]
        full, curt = [_turn("assistant", sentence)], [_turn("assistant", word)]
        demonstrations.append({"messages": asked + (full if number % 2 else curt)})
        preferences.append({"prompt": asked, "chosen": full, "rejected": curt})
    return {"demonstrations.jsonl": demonstrations, "preferences.jsonl": preferences}


def _facts() -> Iterator[tuple[str, str, str]]:
    """Yield questions, each with its answer as a sentence and as a word."""
    for kind, series in (("month", month_name[1:]), ("letter", ascii_uppercase), ("number", list(map(str, range(41))))):
        for first, second in pairwise(series):
            yield f"Which {kind} comes after {first}?", f"The {kind} after {first} is {second}.", second
            yield f"Name the {kind} before {second}.", f"The {kind} before {second} is {first}.", first
    for a, b in product(range(1, 10), repeat=2):
        yield f"What is {a} plus {b}?", f"The sum of {a} and {b} is {a + b}.", str(a + b)


def _turn(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}
