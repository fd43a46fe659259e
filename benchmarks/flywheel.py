"""Play five days of the flywheel recipe: serve the champion, log traffic and thumbs, and run the same config at night.

python -m benchmarks.flywheel [--model FOLDER] [--requests 160]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from tests import servers

DAYS = ("honest", "none", "inverted", "honest", "honest")  # the thumbs of each
RISE = 0.3
BATCHING = ["--continuous-batching", "--cb-block-size=16", "--cb-num-blocks=256", "--cb-max-batch-tokens=256"]


def trimtab(*words):
    command = [sys.executable, "-m", "trimtab", *map(str, words)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def play_day(folder, model, *options):
    """Return the share of answers that pass the rule."""
    port = servers.free_port()
    command = [Path(sys.executable).with_name("transformers"), "serve", model, "--host", "127.0.0.1", "--port", port]
    with servers.Server(folder, port, [*command, "--dtype=float32", *BATCHING], "/health") as server:
        app = [sys.executable, "app.py", f"{server.url}/v1", *map(str, (model, *options))]
        return float(subprocess.run(app, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout.split()[-1])


def play(folder, model, requests):
    trimtab("init", folder, "--recipe", "flywheel")
    config = yaml.safe_load((file := folder / "trimtab.yaml").read_text())
    config["model"], config["data"]["feedback"] = model or config["model"], config["data"]["feedback"][1:]
    file.write_text(yaml.safe_dump(config))
    served, rates, nights = config["model"], [], []
    for day, thumbs in enumerate(DAYS, start=1):
        rates.append(play_day(folder, served, "--requests", requests, "--thumbs", thumbs, "--seed", day))
        started = time.monotonic()
        nights.append(night := json.loads(trimtab("run", file, "--json")))
        tuning = night["stages"].get("tune-policy", {}).get("metrics", {})
        print(f"Day {day}, with {thumbs} thumbs: {rates[-1]:.2f} pass. {night['verdict']}.", *night["reasons"])
        print(" ", {name: tuning.get(name) for name in ("new_rows", "replayed_rows", "steps")}, end=" ")
        print(f"in {time.monotonic() - started:.0f} s", flush=True)
        if night["champion_changed"]:
            trimtab("export", file, served := folder / "served")
    rates.append(play_day(folder, served, "--requests", requests, "--thumbs", "none", "--seed", 0))
    print(f"On the sixth morning, {rates[-1]:.2f} pass.")
    return {
        f"The pass rate rose by {RISE}": rates[-1] - rates[0] >= RISE,
        "The day without thumbs trained nothing": all(each["cached"] for each in nights[1]["stages"].values()),
        "The inverted day left the champion": nights[2]["champion"] == nights[1]["champion"],
        "The good day after it promoted": nights[3]["champion_changed"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--requests", type=int, default=160)
    parser.add_argument("--folder", type=Path, help="Keep the files here.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := options.folder or Path(scratch)).mkdir(exist_ok=True)
        with servers.mlflow(folder) as mlflow:
            os.environ.update(MLFLOW_TRACKING_URI=mlflow.url, MLFLOW_DISABLE_TELEMETRY="true")
            checks = play(folder, options.model, options.requests)
    for name, holds in checks.items():
        print(f"{name}: {'yes' if holds else 'NO'}")
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    main()
