"""Time a night's training with the same new rows, after a history of some rows and of ten times as many.

python -m benchmarks.nights FILE [MODEL]

FILE has `prompt` and `chosen`, which serve as demonstrations.
"""

import json
import sys
import tempfile
from pathlib import Path

from tests.project import Project

NEW, OLD = 128, 128


def night_after(old, rows, model, folder):
    """The first run only has to leave a champion that has seen the old rows."""
    project = Project(folder, model, f"sqlite:///{folder}/mlflow.db")
    data = {"demonstrations": project.write("rows.jsonl", rows[NEW : NEW + old])}
    project.set(start="champion", data=data, reward={}, policy={}, evaluate__samples=4, monitor__checks=0)
    project.set(sft={"epochs": 0.01}, promote={"samples": 4, "max_samples": 4}).run()
    project.mlflow.set_registered_model_alias(project.config["name"], "champion", "1")
    project.write("rows.jsonl", rows[: NEW + old])
    stage = project.set(sft={}, monitor={}).stages("--until", "sft")["sft"]
    counts = {name: stage["metrics"][name] for name in ("new_rows", "replayed_rows", "steps")}
    print(
        f"{old} old rows: {stage['metrics']['train_seconds']:.1f} s training, {stage['seconds']:.1f} s in all.", counts
    )
    return stage["metrics"]["train_seconds"]


def main(file, model="distilbert/distilgpt2"):
    pairs = map(json.loads, Path(file).read_text().splitlines())
    rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in pairs]
    seconds = []
    for old in (OLD, 10 * OLD):
        with tempfile.TemporaryDirectory() as folder:
            seconds.append(night_after(old, rows, model, folder))
    print(f"The ratio is {seconds[1] / seconds[0]:.2f}.")
    sys.exit(seconds[1] > 1.5 * seconds[0])


if __name__ == "__main__":
    main(*sys.argv[1:])
