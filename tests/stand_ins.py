"""The real pipeline, store and registry around stages that train nothing, so that a night takes a moment.

A stand-in model is as strong as `policy.steps` is large, and the gate passes the stronger one.
"""

import random
import shutil
import time
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

from trimtab.gate import promotion
from trimtab.gate.decision import Decision
from trimtab.preflight.plan import Facts
from trimtab.registry.client import MODEL, POLICY, Registry
from trimtab.runtime import finish, start
from trimtab.stages import evaluate, normalize, tokenize, tune_policy
from trimtab.stages.job import Job
from trimtab.tracking.server import connect, database_file

WEIGHTS, WEIGHT_BYTES = "model.safetensors", 100_000
DAY = 86400


class Nights:
    def __init__(self, project, monkeypatch):
        self.project, self.contests, self.days_passed = project.scored_by(promote={}), [], 0
        for stage, metrics in ((tokenize, {}), (normalize, {"gain": 1.0, "bias": 0.0}), (evaluate, {})):
            monkeypatch.setattr(stage, "run", lambda job, metrics=metrics: metrics)
        monkeypatch.setattr(tune_policy, "run", _tune)
        monkeypatch.setattr(promotion, "decide", self._decide)
        monkeypatch.setattr(promotion, "package", _package)
        monkeypatch.setattr(Job, "prompts", SimpleNamespace(evaluation=[]))
        monkeypatch.setattr(start, "facts_of", lambda *_: Facts(10**5, 10**5, context=96, has_chat_template=False))
        monkeypatch.setattr(start, "_preflight", lambda *_, **__: None)
        monkeypatch.setattr(finish, "report_of", lambda *_, **__: "<p>A report.</p>")
        monkeypatch.setattr("trimtab.runtime.stage.following", lambda *_: nullcontext())  # live curves
        monkeypatch.setattr("trimtab.tracking.run.Run.log_config", lambda *_: None)
        monkeypatch.setattr(time, "time", lambda now=time.time: now() + self.days_passed * DAY)

    def run(self, strength, *changes):
        return self.project.run(*self.flags(strength, *changes))

    def flags(self, strength, *changes):
        return [f"--set={change}" for change in (f"policy.steps={strength}", *changes)]

    def gate(self, strength, *changes):
        """Return the metrics of `promote`."""
        return self.run(strength, *changes)["stages"]["promote"]["metrics"]

    def on_s3(self, bucket):
        """Move the store to the bucket. Its versions get a database of their own, since the bucket will be gone."""
        database = copy_of(self.project.config["tracking_uri"], self.project.folder / "own")
        self.project.set(store=f"{bucket}/store", tracking_uri=database)

    def status(self):
        return self.project("status", "--json").json

    @property
    def registry(self):
        return Registry(self.project.config["tracking_uri"], self.project.config["name"])

    @property
    def champion(self):
        return int(self.project.mlflow.get_registered_model(self.project.config["name"]).aliases.get("champion", 0))

    def files_of(self, number):
        """Return the folder of a version, in an MLflow that keeps its artifacts on this disk."""
        return Path(self.registry.version(number).source.removeprefix("file://"))

    def damage(self, number):
        with (self.files_of(number) / POLICY / WEIGHTS).open("r+b") as weights:
            weights.seek(-100, 2)
            weights.write(bytes(100))

    def _decide(self, job, champion):
        if champion and not champion.folder:
            return Decision(True, ["It is the champion already."], {})
        ours, theirs = _strength(job.input("tune-policy")), _strength(champion.folder) if champion else 0
        self.contests.append((ours, theirs))
        return Decision(ours > theirs, [f"Its strength is {ours}, against {theirs}."], {"lead": ours - theirs})


def interrupt(monkeypatch, owner, method, meanwhile):
    """Do something else just before the method's next call."""
    original = getattr(owner, method)

    def held(*arguments):
        monkeypatch.setattr(owner, method, original)
        meanwhile()
        return original(*arguments)

    monkeypatch.setattr(owner, method, held)


def copy_of(database, folder):
    """Return the URI of another SQLite registry. Copying one is much quicker than making one."""
    connect(database)
    folder.mkdir()
    return f"sqlite:///{shutil.copy(database_file(database), folder)}"


def _tune(job):
    strength = job.config.policy.steps.to_bytes(4)
    (job.folder / WEIGHTS).write_bytes(strength + random.Random(job.key).randbytes(WEIGHT_BYTES - 4))
    return {}


def _strength(folder):
    return int.from_bytes((folder / WEIGHTS).read_bytes()[:4])


def _package(policy, destination, _):
    assert destination.name == MODEL
    shutil.copytree(policy, destination / POLICY)
    (destination / "MLmodel").write_text("flavors: {}")
