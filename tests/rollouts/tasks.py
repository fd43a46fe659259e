"""A project that teaches a tiny model the task in doors.py."""

import json
import random
from pathlib import Path

from transformers.utils import get_json_schema

from tests.rollouts.agents import call, save_agent
from tests.rollouts.doors import COLOURS, Doors
from tests.tiny import PLAIN, sentence
from trimtab.data.content import as_call

SCHEMAS = [get_json_schema(Doors.enter), get_json_schema(Doors.look)]


def demonstration(rng):
    """It shows the form of the calls, but mostly opens any door."""
    colour = rng.choice(COLOURS)
    door = colour if rng.random() < 0.25 else rng.choice(COLOURS)
    turns = [
        {"role": "user", "content": sentence(rng, PLAIN, 4)},
        {"role": "assistant", "content": "", "tool_calls": [as_call("look", {})]},
        {"role": "tool", "content": colour},
        {"role": "assistant", "content": "", "tool_calls": [as_call("enter", {"door": door})]},
    ]
    return {"messages": turns, "tools": SCHEMAS}


def with_doors(project, **values):
    rng = random.Random(0)
    listed = "".join(json.dumps(each["function"]) + "\n" for each in SCHEMAS)
    corpus = [f"system\nTools:\n{listed}", "user\n", "assistant\n", "tool\n", *COLOURS, *(f" {w}" for w in PLAIN)]
    corpus += [call("look"), *call("enter", door="@").split("@")]
    project.write("doors.py", Path(__file__).with_name("doors.py").read_text())
    prompts = [{"prompt": sentence(rng, PLAIN, 4), "colour": rng.choice(COLOURS)} for _ in range(600)]
    data = {
        "demonstrations": project.write("shown.jsonl", [demonstration(rng) for _ in range(200)]),
        "prompts": project.write("tasks.jsonl", prompts),
    }
    return project.set(
        model=str(save_agent(project.folder / "model", corpus * 4)),
        data=data,
        reward={},
        environment={"factory": "doors.py:Doors", "max_turns": 3, "concurrency": 32},
        generation={"max_new_tokens": 24},
        sft={"learning_rate": 0.01, "epochs": 6},
        policy={"method": "grpo", "steps": 2, "learning_rate": 1e-4, "schedule": "constant"},
    ).set(**values)
