"""The time and peak memory of `tokenize` and `cache-rewards` on some rows, and on ten times as many.

Also the processor time to tokenise one dialogue, and to run KTO, with ten times the turns or rows.
"""

import json
import tempfile
import timeit
from pathlib import Path
from time import process_time

from benchmarks.timing import peak_bytes
from benchmarks.training_memory import alone
from tests.data.chat_families import FAMILIES, codec_of
from tests.project import Project, pairs, texts
from tests.tiny import save_model
from trimtab import tune
from trimtab.config.data import Data
from trimtab.data.demonstrations import write_demonstrations
from trimtab.data.sources import Sources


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


def dialogue_seconds(family: str, turns: int, max_length: int) -> float:
    """The least processor time of five, from the file to the table of tokens."""
    roles = ("user", "assistant") * (turns // 2)
    messages = [{"role": role, "content": f"This is turn {n}, of a few words."} for n, role in enumerate(roles)]
    with tempfile.TemporaryDirectory() as name:
        folder, codec = Path(name), codec_of(FAMILIES[family])
        (folder / "rows.jsonl").write_text(json.dumps({"messages": messages}))
        data = Data(demonstrations=str(folder / "rows.jsonl"), max_length=max_length, validation_share=0.1)
        timer = timeit.Timer(lambda: write_demonstrations(data, Sources(folder, ""), codec, folder), timer=process_time)
        return min(timer.repeat(5, 1))


def dialogues() -> None:
    # Qwen3's template makes a row of each answer, so only a limit on their length keeps the tokens linear.
    for family, max_length in (("Qwen2.5", 100_000), ("GLM-4.5", 100_000), ("Qwen3", 256)):
        short, long = (dialogue_seconds(family, turns, max_length) for turns in (40, 400))
        print(f"{family}: 40 turns take {short:.3f} s. Ten times as many take {long / short:.1f} times the time.")


def feedback(model: Path, rows: int = 1000) -> None:
    def seconds(count: int) -> float:
        thumbs = [
            {"prompt": row["prompt"], "completion": row["chosen"], "label": n % 2} for n, row in enumerate(pairs(count))
        ]
        started = process_time()
        tune(model, feedback=thumbs, method="kto", batch_size=16, epochs=1)
        return process_time() - started

    _, short, long = map(seconds, (100, rows, 10 * rows))  # the first pays for the imports
    print(f"KTO: {rows:,} rows take {short:.1f} s. Ten times as many take {long / short:.1f} times the time.")


def main() -> None:
    dialogues()
    with tempfile.TemporaryDirectory() as folder:
        model = save_model(Path(folder))
        feedback(model)
        for stage, rows in (("cache-rewards", 20_000), ("tokenize", 100_000)):
            (time, memory), (long, large) = (measure(stage, count, model) for count in (rows, 10 * rows))
            print(
                f"{stage}: {rows:,} rows take {time:.0f} s and {memory:.0f} MB. Ten times as many take "
                f"{long / time:.1f} times the time and {large / memory:.2f} times the memory.",
                flush=True,
            )


if __name__ == "__main__":
    main()
