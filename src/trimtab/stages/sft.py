"""Fine-tune the model on demonstrations."""

from trimtab.config.core import NEW_TOKENS, Generation
from trimtab.data.codec import Codec
from trimtab.data.demonstrations import read_demonstrations
from trimtab.data.turns import Demonstration, end_of_turn
from trimtab.distributed import ranks
from trimtab.methods.sft import SFT
from trimtab.models.policy import Policy
from trimtab.models.policy_files import load_policy, save_policy
from trimtab.rollouts.source import RolloutSource
from trimtab.stages.job import Job, Results
from trimtab.stages.monitoring import train_monitored


def run(job: Job) -> Results:
    config = job.config
    codec = Codec.of(job.models.original(), config.data)
    rows = read_demonstrations(job.whole_config.data, job.sources, codec, config.monitor.is_on)
    if not rows.train:
        return _pass_on(job)
    # Its key holds no `generation`, so the saved model gets room for the longest demonstration.
    longest = min(codec.context // 2, max(sum(row["trained"]) for row in rows.train))
    policy = job.models.policy_to_tune(config.sft, Policy, Generation(max_new_tokens=longest), rows.train.token_ids())
    policy.add_end_tokens(end_of_turn(codec))
    train, held_out, check = (each.map(Demonstration) for each in (rows.train, rows.validation, rows.check))
    learner = SFT(policy, train, held_out, config.sft, config.seed, check)

    source = RolloutSource(Generation(max_new_tokens=min(longest, NEW_TOKENS)), {})
    results = train_monitored(job, learner, policy, source, rows)
    policy.make_plain()
    if ranks.is_rank_zero():
        save_policy(policy, job.folder)
        job.record_origin(rows.conversations())
    return results | {"rows": len(rows.train), "held_out": rows.held_out} | job.row_counts("demonstrations")


def _pass_on(job: Job) -> Results:
    """With no new demonstrations, the later stages go on from the inherited model as it is."""
    if ranks.is_rank_zero():
        save_policy(load_policy(job.models.inherited(), job.config.precision), job.folder)
        job.record_origin(())
    return dict.fromkeys(("steps", "kept_step", "rows", "new_rows", "replayed_rows"), 0)
