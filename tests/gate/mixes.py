"""Random mixes of roles and layouts, from one pool of conversations. Each names itself in its first question."""

import re

import pyarrow.parquet as pq

POOL = 240
SPEAKERS = {"user": "human", "assistant": "gpt"}


def turns(number, answers):
    """Return a conversation up to the question that follows so many answers."""
    texts = [f"topic{number}x is it good?", "it was.", "and the soup?", "fine.", "and the room?"][: 2 * answers + 1]
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]


def answer(text):
    return [{"role": "assistant", "content": text}]


def transcript(asked, text):
    said = (f"\n\n{'Human' if turn['role'] == 'user' else 'Assistant'}: {turn['content']}" for turn in asked)
    return f"{''.join(said)}\n\nAssistant:{text}"


def first(asked):
    return asked[0]["content"]


GOOD, BAD = " it was very good", " it was very bad"  # their shared start hides where a prompt ends
LAYOUTS = {
    "demonstrations": [
        lambda asked: {"messages": asked + answer(GOOD)},
        lambda asked: {
            "conversations": [{"from": SPEAKERS[t["role"]], "value": t["content"]} for t in asked + answer(GOOD)]
        },
        lambda asked: {"prompt": first(asked), "completion": GOOD},
        lambda asked: {"instruction": first(asked).upper(), "output": GOOD},
    ],
    "preferences": [
        lambda asked: {"prompt": asked, "chosen": answer(GOOD), "rejected": answer(BAD)},
        lambda asked: {"chosen": asked + answer(GOOD), "rejected": asked + answer(BAD)},
        lambda asked: {"prompt": first(asked), "chosen": GOOD, "rejected": BAD},
        lambda asked: {"chosen": first(asked) + GOOD, "rejected": first(asked) + BAD},
        lambda asked: {"chosen": transcript(asked, GOOD), "rejected": transcript(asked, BAD)},
    ],
    "prompts": [lambda asked: {"prompt": asked}, lambda asked: {"prompt": first(asked)}],
}
LAYOUTS["feedback"] = LAYOUTS["preferences"]


def mix(rng, project, can_validate=True):
    """Give a project a random config of data, and return its method."""

    def file(role, name, count):
        layout = rng.choice(LAYOUTS[role])
        return project.write(
            name, [layout(turns(number, rng.randrange(3))) for number in rng.sample(range(POOL), count)]
        )

    graded = rng.choice(["preferences", "preferences", "feedback"])
    roles = [graded, *(role for role in ("demonstrations", "prompts") if rng.random() < 0.6)]
    data = {role: file(role, f"{role}.jsonl", POOL // 2) for role in roles}
    data |= {
        "validation_share": rng.choice([0.2, 0.3, 0.5]),
        "prompt_template": rng.choice(["{prompt}", "Q: {prompt}"]),
    }
    if can_validate and rng.random() < 0.3:
        data["validation"] = {role: file(role, f"test-{role}.jsonl", POOL // 4) for role in rng.sample(roles, 1)}
    method = "kto" if graded == "feedback" else rng.choice(["dpo", "rloo"])
    project.set(data=data, policy={"method": method}, reward={})
    return method


def named(texts):
    """Return the conversations that these texts, or anything that holds them, belong to."""
    return set(re.findall(r"topic(\d+)x", repr(texts).lower()))


def in_table(path, codec):
    """Return the conversations in a table's training rows, by their tokens."""
    rows = [row for row in pq.read_table(path).to_pylist() if not row.get("held_out")]
    return named([codec.spelled(row.get("ids") or row["shared"] + row["tails"][0]) for row in rows])
