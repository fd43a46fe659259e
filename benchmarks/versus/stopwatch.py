"""Times one side's steps, and waits between them while the other side takes its own."""

import json
import os
import re
import sys
import time
from pathlib import Path

import torch


class Stopwatch:
    def __init__(self):
        self.reports = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)  # what libraries print is no report

    def watch(self, model, sampler=None, method=None):
        """Sampling is the time in `sampler.method`. The update starts with the model's first pass with gradients."""
        model.get_input_embeddings().register_forward_pre_hook(lambda *_: self._note_pass())
        if sampler:
            sample = getattr(sampler, method)

            def timed(*arguments, **keywords):
                started, result = _now(), sample(*arguments, **keywords)
                self.sampling += _now() - started
                return result

            setattr(sampler, method, timed)

    def start(self):
        print("{}", file=self.reports)
        self._wait()

    def lap(self):
        ended = _now()
        phases = {"sample": self.sampling, "score": self.updating - self.started - self.sampling}
        phases["update"] = ended - self.updating
        print(json.dumps({"phases": phases, "peak": peak_bytes()}), file=self.reports)
        self._wait()

    def _wait(self):
        sys.stdin.readline()
        self.started, self.sampling, self.updating = _now(), 0.0, None

    def _note_pass(self):
        if torch.is_grad_enabled() and self.updating is None:
            self.updating = _now()


def peak_bytes():
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    # Not ru_maxrss, which starts at the parent's peak.
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _now():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()
