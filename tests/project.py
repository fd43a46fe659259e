"""A user's folder with a config and data, and the `trimtab` command run inside it."""

import io
import json
import os
import random
import signal
import subprocess
import sys
import uuid
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import yaml

from tests.tiny import BAD, GOOD, PLAIN, sentence
from trimtab import cli
from trimtab.config.reading import assign
from trimtab.signals import STOP_SIGNALS
from trimtab.tracking.server import connect

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
VOWELS = {"function": "scorers.py:vowels"}
SCORERS = """
def vowels(prompts, responses):
    return [sum(letter in "aeiou" for letter in text) / (1 + len(text)) for text in responses]

def few_vowels(prompts, responses):
    return [-share for share in vowels(prompts, responses)]
"""


class Ended(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    @property
    def lines(self):
        assert self.status == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]

    def refused(self, *words):
        assert self.status == 2, self.err
        assert all(word in self.err for word in words), self.err
        assert "Traceback" not in self.err


def trimtab(*words):
    """In this process, which spares each test the seconds that importing torch takes."""
    out, err, handlers = io.StringIO(), io.StringIO(), {kind: signal.getsignal(kind) for kind in STOP_SIGNALS}
    logger = cli.logging.getLogger("trimtab")
    try:
        with patch("sys.argv", ["trimtab", *map(str, words)]), redirect_stdout(out), redirect_stderr(err):
            cli.main()
    except SystemExit as end:
        return Ended(end.code, out.getvalue(), err.getvalue())
    finally:
        logger.handlers, logger.propagate = [], True
        for kind, handler in handlers.items():
            signal.signal(kind, handler)


def spawn(*words, python=(), environment=None, **options):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src")} | (environment or {})
    command = [sys.executable, *python, "-m", "trimtab", *map(str, words)]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def ended(process):
    out, err = process.communicate(timeout=300)
    return Ended(process.returncode, out, err)


def pairs(count, seed=0):
    rng = random.Random(seed)
    return [
        {
            "prompt": sentence(rng, PLAIN, 3),
            "chosen": f" {sentence(rng, GOOD, 2)}",
            "rejected": f" {sentence(rng, BAD, 2)}",
        }
        for _ in range(count)
    ]


def texts(count, seed=0):
    rng = random.Random(seed)
    return [{"text": sentence(rng, GOOD + BAD + PLAIN, 8)} for _ in range(count)]


class Project:
    def __init__(self, folder, model, tracking_uri):
        self.folder, self.file = Path(folder), Path(folder) / "trimtab.yaml"
        self.config = {
            "name": f"test-{uuid.uuid4().hex[:8]}",
            "model": str(model),
            "precision": "fp32",  # so that results do not depend on the hardware
            "tracking_uri": tracking_uri,
            "data": {"preferences": self.write("pairs.jsonl", pairs(120))},
            "reward": {"learning_rate": 0.003},
            "normalize": {"samples": 32},
            "generation": {"max_new_tokens": 6},
            "policy": {"steps": 2, "batch_size": 8},
            "evaluate": {"samples": 16},
        }
        self.write("scorers.py", SCORERS)
        self.set()

    def write(self, name, content):
        text = content if isinstance(content, str) else "".join(json.dumps(row) + "\n" for row in content)
        (self.folder / name).write_text(text, "utf-8", newline="")
        return name

    def set(self, **values):
        """`policy__steps=3` sets policy.steps."""
        for path, value in values.items():
            assign(self.config, path.replace("__", "."), value)
        self.file.write_text(yaml.safe_dump(self.config))
        return self

    def scored_by(self, scorer=VOWELS, **values):
        prompts = self.write("prompts.jsonl", [{"prompt": row["prompt"]} for row in pairs(200)])
        return self.set(data={"prompts": prompts, "validation_share": 0.2}, reward={"scorer": scorer}).set(**values)

    def learning(self, steps=12, **values):
        """Enough tuning for the reward to rise clearly."""
        policy = {"method": "rloo", "steps": steps, "batch_size": 32, "learning_rate": 0.01, "kl_coef": 0.01}
        return self.scored_by(policy=policy | {"schedule": "constant"}, evaluate__samples=64).set(**values)

    def __call__(self, command, *words):
        return trimtab(command, self.file, *words)

    def run(self, *words):
        return self("run", "--json", *words).json

    def stages(self, *words):
        return self.run(*words)["stages"]

    def rerun(self, *words):
        """The stages that did their work."""
        return [name for name, result in self.stages(*words).items() if not result["cached"]]

    def validate(self):
        return self("validate", "--json").json["data"]

    @property
    def mlflow(self):
        return connect(self.config["tracking_uri"])

    def runs(self):
        """Oldest first."""
        experiment = self.mlflow.get_experiment_by_name(self.config["name"])
        return self.mlflow.search_runs([experiment.experiment_id])[::-1]
