"""Times a run in its own process. The clock stands still while the referee looks at the weights."""

from typing import NamedTuple

import torch

from benchmarks.timing import now, peak_bytes
from benchmarks.versus.products import Products


class Report(NamedTuple):
    steps: int
    seconds: float
    peak_bytes: int
    operations: int = 0


class Stopwatch:
    def __init__(self, run, pipe):
        self.run, self.pipe = run, pipe
        self.steps, self.seconds, self.products = 0, 0.0, Products()

    def start(self, model):
        if self.run.counts_products:
            self.products.__enter__()  # until the process ends
        self.model, self.started = model, now()

    def count_step(self):
        self.steps += 1
        if self.steps % self.run.workload.steps_between_checks == 0:
            self.seconds += now() - self.started
            torch.save(self.model.state_dict(), self.run.weights)
            self.pipe.send(Report(self.steps, self.seconds, peak_bytes(), self.products.operations))
            self.pipe.recv()
            self.started = now()
