"""Times a run in its own process. The clock stands still while the referee looks at the weights."""

import torch

from benchmarks.timing import now, peak_bytes


class Stopwatch:
    def __init__(self, run, pipe):
        self.run, self.pipe = run, pipe
        self.steps, self.seconds = 0, 0.0

    def start(self, model):
        self.model, self.started = model, now()

    def count_step(self):
        self.steps += 1
        if self.steps % self.run.workload.steps_between_checks == 0:
            self.seconds += now() - self.started
            torch.save(self.model.state_dict(), self.run.weights)
            self.pipe.send((self.steps, self.seconds, peak_bytes()))
            self.pipe.recv()
            self.started = now()
