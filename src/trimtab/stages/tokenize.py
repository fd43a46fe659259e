"""Read, check, split and tokenise the data into Parquet."""

from pathlib import Path

from trimtab.config.schema import Config
from trimtab.data.codec import Codec
from trimtab.data.comparisons import ComparisonWriter
from trimtab.data.preparation import Preparation
from trimtab.data.records import Reader
from trimtab.data.sources import DataFile, Sources
from trimtab.data.tally import Report
from trimtab.models.roles import backbone_model, original_model
from trimtab.stages.job import Job, Results
from trimtab.stages.label import COMPARISONS

REPORT = "report.json"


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
    codec = Codec.of(original_model(config.model, data, sources, weights=False), data)
    reward_codec = Codec.of(backbone_model(config, sources, weights=False), data)
    preparation = Preparation(data, sources, codec, codec.tokenizer.get_vocab() == reward_codec.tokenizer.get_vocab())
    reader = Reader.of(data, reward_codec.tokenizer, preparation.reads_token_ids)
    comparisons = ComparisonWriter(data, sources, reader, reward_codec, config.policy_data)
    report: Report = {}
    if data.preferences or data.feedback or labels:
        report |= comparisons.write(labels, folder)
    elif data.validation:  # its labels are not made yet
        report |= comparisons.check_validation(data.validation, folder)
    prompts, held_out = preparation.write_prompts(config.generation.max_new_tokens, folder)
    if data.texts:
        report |= preparation.write_texts(held_out, config.rewards_in_texts, folder)
    return report | prompts
