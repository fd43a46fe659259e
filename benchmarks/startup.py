"""The CPU time of commands that have little to do, as a ratio to that of importing a package."""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from tests import tiny
from tests.project import VOWELS, Project

ROUNDS = 15


def cpu_seconds(*words: object) -> float:
    def used() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = used()
    subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True)
    return used() - before


def beside_import(package: str, title: str, *words: object) -> None:
    """The two take turns, after one round of warm-up."""
    times = [(cpu_seconds("-m", "trimtab", *words), cpu_seconds("-c", f"import {package}")) for _ in range(ROUNDS + 1)]
    ratios = [own / theirs for own, theirs in times[1:]]
    own, theirs = map(median, zip(*times[1:], strict=True))
    print(
        f"{title}: {own:.2f} s beside {theirs:.2f} s for `import {package}`, "
        f"{median(ratios):.2f} times ({min(ratios):.2f} to {max(ratios):.2f})"
    )


def main() -> None:
    beside_import("torch", "--help", "--help")
    with tempfile.TemporaryDirectory() as folder:
        model = tiny.save_model(Path(folder, "model"), "gpt2", "plain")
        project = Project(folder, model, "sqlite:///mlflow.db").set(evaluate__judge=VOWELS, promote={})
        project.run()
        beside_import("mlflow", "An unchanged run", "run", project.file)


if __name__ == "__main__":
    main()
