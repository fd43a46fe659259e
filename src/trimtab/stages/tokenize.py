"""Read, check, split and tokenise the data into Parquet."""

from dataclasses import replace
from pathlib import Path

from trimtab.config.schema import Config
from trimtab.data.codec import Codec
from trimtab.data.comparisons import ComparisonWriter
from trimtab.data.prompts import write_prompts, write_texts
from trimtab.data.records import Reader
from trimtab.data.roles import Roles
from trimtab.data.sources import DataFile, Sources
from trimtab.data.tally import Report
from trimtab.models.roles import backbone_model, original_codec
from trimtab.stages.job import Job, Results
from trimtab.stages.label import COMPARISONS

REPORT = "report.json"
REFEREE = "referee"  # the folder of the policy's own rows, as a reward model reads them


def run(job: Job) -> Results:
    labels = [DataFile(COMPARISONS, job.input("label") / COMPARISONS)] if "label" in job.inputs else []
    report = prepare(job.config, job.sources, labels, job.folder)
    job.write(REPORT, {"data": report})
    return {
        f"{role}/{name}": sum(value.values()) if name == "dropped" else value
        for role, counts in report.items()
        for name, value in counts.items()
        if name == "dropped" or isinstance(value, int)
    }


def prepare(config: Config, sources: Sources, labels: list[DataFile], folder: Path) -> Report:
    data = config.data
    codec = original_codec(config, sources)
    reward_codec = Codec.of(backbone_model(config, sources, weights=False), data)
    has_ids = codec.tokenizer.get_vocab() == reward_codec.tokenizer.get_vocab()  # or token ids would be ambiguous
    roles = Roles(data, sources, Reader.of(data, codec.tokenizer, has_ids))
    for_reward = ComparisonWriter(data, sources, Reader.of(data, reward_codec.tokenizer, has_ids), reward_codec)
    for_policy = ComparisonWriter(data, sources, roles.reader, codec, config.policy_data)
    report: Report = {}
    if labels or roles.parts("preferences") or roles.parts("feedback"):
        report |= (for_policy if config.policy_data else for_reward).write(labels, folder)
    if config.trains_referee:
        (folder / REFEREE).mkdir()
        for_referee = replace(for_reward, codec=replace(reward_codec, closes_texts=True))
        for_referee.write(labels, folder / REFEREE, ", for the gate's referee")
    prompts = write_prompts(roles, codec, config.generation.max_new_tokens, folder)
    if data.texts:
        report |= write_texts(roles, codec, config.rewards_in_texts, folder)
    return report | prompts
