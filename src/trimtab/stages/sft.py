"""Fine-tune the model on demonstrations."""

import time

from trimtab.config.core import Generation
from trimtab.data.codec import Codec
from trimtab.data.demonstrations import read_demonstrations
from trimtab.data.turns import Demonstration, end_of_turn
from trimtab.distributed import ranks
from trimtab.evaluation.measurement import improvement
from trimtab.methods.sft import SFT
from trimtab.models.policy import Policy
from trimtab.models.policy_files import save_policy
from trimtab.stages.job import Job, Results
from trimtab.training.loop import train


def run(job: Job) -> Results:
    config = job.config
    codec = Codec.of(job.models.original(), config.data)
    rows = read_demonstrations(config.data, job.sources, codec)
    # Its key holds no `generation`, so the saved model gets room for the longest demonstration.
    generation = Generation(max_new_tokens=min(codec.context // 2, max(sum(row["trained"]) for row in rows.train)))
    policy = job.models.policy_to_tune(config.sft, Policy, generation)
    policy.add_end_tokens(end_of_turn(codec))
    learner = SFT(policy, rows.train.map(Demonstration), rows.validation.map(Demonstration), config.sft, config.seed)

    started = time.monotonic()
    resumed_from = train(learner, config.seed, job.emit, job.checkpoints)
    results = {"steps": learner.steps, "resumed_from": resumed_from, "train_seconds": time.monotonic() - started}
    results |= learner.finish(learner.steps)
    gains = learner.held_out_gains()
    results |= improvement(gains.rows, rows.validation.column("prompt_id"), gains.moved, rows.held_out)
    policy.make_plain()
    if ranks.is_rank_zero():
        save_policy(policy, job.folder)
        job.record_origin(rows.train.column("prompt_id"))
    return results | {"rows": len(rows.train), "held_out": rows.held_out}
