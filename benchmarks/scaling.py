"""The time and peak memory of `tokenize` and `cache-rewards` on some rows, and on ten times as many."""

import json
import tempfile
from pathlib import Path

from benchmarks.timing import peak_bytes
from benchmarks.training_memory import alone
from tests.project import Project, pairs, texts
from tests.tiny import save_model


def measure(stage: str, rows: int, model: Path) -> tuple[float, float]:
    """The stage's seconds, and its process's peak megabytes."""
    with tempfile.TemporaryDirectory() as folder:
        project = Project(folder, model, "sqlite:///mlflow.db")
        with (project.folder / "rows.jsonl").open("w") as file:
            for seed in range(rows // 1000):
                for number, row in enumerate((pairs if stage == "tokenize" else texts)(1000, seed)):
                    own = {"prompt": f"{seed} {number} {row['prompt']}"} if "prompt" in row else {}
                    print(json.dumps(row | own), file=file)
        if stage == "tokenize":
            project.set(data__preferences="rows.jsonl")
        else:
            project.set(data__texts="rows.jsonl", policy={"method": "ilql"})
        return alone(run_until, project, stage)


def run_until(project: Project, stage: str) -> tuple[float, float]:
    return project.stages("--until", stage)[stage]["seconds"], peak_bytes() / 2**20


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = save_model(Path(folder))
        for stage, rows in (("cache-rewards", 20_000), ("tokenize", 100_000)):
            (time, memory), (long, large) = (measure(stage, count, model) for count in (rows, 10 * rows))
            print(
                f"{stage}: {rows:,} rows take {time:.0f} s and {memory:.0f} MB. Ten times as many take "
                f"{long / time:.1f} times the time and {large / memory:.2f} times the memory.",
                flush=True,
            )


if __name__ == "__main__":
    main()
