"""Check the training core on this computer's GPU, and write one report. It needs none of the pipeline's packages."""

import os
import signal
import subprocess
import sys
import time
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple

import torch

REPORT = Path("gpu-check.md")
SECONDS, RESERVED_SECONDS = 580, 45  # for all parts, and for each that has not run yet
LAST_LINES = 60
PYTEST = "pytest -q -W ignore --tb=short --show-capture=no -p no:cacheprovider"
PACKAGES = ("torch", "transformers", "peft", "accelerate", "bitsandbytes")

# Each is a module with its arguments, and runs in a process of its own, since a CUDA error spoils all later work.
PARTS = {
    "Correctness": f"{PYTEST} tests/methods/test_devices.py tests/sampling/test_builtin.py "
    "tests/sampling/test_refilling.py tests/models/test_attention.py",
    "Lean decoding and the CUDA graph": f"{PYTEST} tests/sampling/test_decoding.py",
    "QLoRA": f"{PYTEST} tests/models/test_quantization.py",
    "The memory estimate beside the peak": "benchmarks.training_memory --quick",
    "Two ranks": f"{PYTEST} tests/distributed/test_processes.py -k two_processes",
    "Tokens a second beside plain transformers": "benchmarks.throughput",
}
NO_TESTS = 5  # pytest's status when a whole file skips


class Finding(NamedTuple):
    title: str
    result: str
    seconds: float
    output: str


def run_part(title: str, words: list[str], limit: float) -> Finding:
    started = time.monotonic()
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-m", *words], **options) as process:
        try:
            output = process.communicate(timeout=limit)[0]
            result = {0: "passed", NO_TESTS: "skipped"}.get(process.returncode, "FAILED")
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # its ranks too
            output, result = f"{process.communicate()[0]}\nIt ran out of time.", "FAILED"
    if result == "passed" and " skipped" in output and " passed" not in output:
        result = "skipped"
    return Finding(title, result, time.monotonic() - started, "\n".join(output.splitlines()[-LAST_LINES:]))


def report(findings: list[Finding]) -> str:
    cards = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    versions = sorted({f"{each.name} {each.version}" for each in distributions() if each.name in PACKAGES})
    lines = [f"# gpu-check on {', '.join(cards) or 'a CPU, since there is no GPU'}", "", ", ".join(versions), ""]
    lines += ["| Part | Result | Seconds |", "| --- | --- | --- |"]
    lines += [f"| {each.title} | {each.result} | {each.seconds:.0f} |" for each in findings]
    for each in findings:
        lines += ["", f"## {each.title}", "", "```", each.output, "```"]
    return "\n".join(lines) + "\n"


def check(parts: dict[str, str], file: Path, seconds: float) -> bool:
    """Return whether no part failed. The report is written after each, so an interrupted check leaves one too."""
    deadline, findings = time.monotonic() + seconds, []
    for later, (title, command) in zip(reversed(range(len(parts))), parts.items(), strict=True):
        findings.append(run_part(title, command.split(), deadline - time.monotonic() - later * RESERVED_SECONDS))
        print(f"{title}: {findings[-1].result}", flush=True)
        file.write_text(report(findings))
    return all(each.result != "FAILED" for each in findings)


if __name__ == "__main__":
    passed = check(PARTS, REPORT, SECONDS)
    print(f"The report is {REPORT}.")
    sys.exit(not passed)
