"""SIGKILL at seeded random points, then a restart with an empty disk. `make kills` runs many more."""

import multiprocessing
import os
import random
import signal
import tempfile

import pytest

from tests.project import VOWELS, pairs, texts, trimtab
from tests.rollouts.tasks import with_doors
from trimtab.store.artifacts import Artifact
from trimtab.store.s3 import S3Storage
from trimtab.training import loop

KILLS = int(os.environ.get("TRIMTAB_KILLS", 1))  # for each kind of training
COMMON = {"steps": 12, "batch_size": 8, "learning_rate": 0.003, "checkpoint_every": 2}
POLICIES = {
    "ppo": {"kl_target": 0.01, "kl_horizon": 8, "minibatches": 2},
    "rloo": {},
    "grpo": {"schedule": "cosine", "warmup_steps": 3},
    "ilql": {"head_width": 8, "target_every": 3, "sweep_every": 5, "sweep_samples": 4},
    "dpg": {"offline": True, "proposal_every": 3, "max_prompts": 2, "calibration_samples": 64},
    "dpo": {"epochs": 2},
    "kto": {"epochs": 1, "lora_rank": 2},
}


def run_and_die(words, environment, scratch, countdown):
    """Dies just before the nth update, upload or write, which come from two threads."""
    os.environ.update(environment)
    tempfile.tempdir, left = tempfile.mkdtemp(dir=scratch), [countdown]

    def fatal(function):
        def counted(*arguments, **keywords):
            left[0] -= bool(os.environ.get("TRAINING"))
            if left[0] < 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **keywords)

        return counted

    def accumulate(*arguments, real=loop.accumulate):
        os.environ["TRAINING"] = "begun"
        return real(*arguments)

    loop.accumulate = fatal(accumulate)
    S3Storage.upload, S3Storage.write = fatal(S3Storage.upload), fatal(S3Storage.write)
    trimtab(*words)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["reward", "sft", "agent", *POLICIES])
def test_a_killed_run_ends_with_identical_weights(project, bucket, kind):
    stage = {"reward": "train-reward", "sft": "sft"}.get(kind, "tune-policy")
    project.set(precision="auto")
    if kind == "reward":
        project.set(reward={"batch_size": 9, "checkpoint_every": 2})
    elif kind == "sft":
        rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in pairs(120)]
        project.set(data__demonstrations=project.write("sft.jsonl", rows), sft={"batch_size": 9, "checkpoint_every": 2})
    elif kind == "agent":
        with_doors(project, sft__epochs=2, monitor__checks=0)
        model = project.stages("--until", "sft")["sft"]["uri"]
        project.set(model=model, data__demonstrations=None, sft={}, policy=COMMON | {"method": "grpo"})
    elif kind in ("dpo", "kto"):
        policy = {"method": kind, "learning_rate": 0.003, "checkpoint_every": 2} | POLICIES[kind]
        project.set(data={"preferences" if kind == "dpo" else "feedback": "pairs.jsonl"}, policy=policy)
    else:
        project.scored_by(VOWELS, policy=COMMON | POLICIES[kind] | {"method": kind})
        project.set(data__texts=project.write("texts.jsonl", texts(40)) if kind == "ilql" else None)
    wanted = Artifact.open(project.stages("--until", stage)[stage]["uri"]).digest

    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([__name__, "trimtab.stages.tune_policy", "mlflow.store.tracking.sqlalchemy_store"])
    rng, resumed = random.Random(kind), []
    for kill in range(KILLS):
        project.set(store=f"{bucket}/{kill}")
        arguments = (["run", project.file, "--until", stage], dict(os.environ), project.folder, rng.randrange(8, 20))
        victim = processes.Process(target=run_and_die, args=arguments)
        victim.start()
        victim.join()
        assert victim.exitcode == -signal.SIGKILL
        result = project.stages("--until", stage)[stage]
        assert Artifact.open(result["uri"]).digest == wanted and not result["cached"]
        resumed.append(result["metrics"]["resumed_from"])
    print(f"{kind}: {KILLS} kills, resumed from steps {resumed}")
