"""Read, check, split and tokenise the data into Parquet."""

from pathlib import Path

from trimtab.config.schema import Config
from trimtab.data.codec import Codec
from trimtab.data.preparation import Preparation, Report
from trimtab.data.sources import DataFile, Sources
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
    def codec(model: str) -> Codec:
        return Codec.load(sources.model(model, weights=False), config.data.prompt_template)

    data, policy_codec, reward_codec = config.data, codec(config.model), codec(config.backbone)
    same_ids = policy_codec.tokenizer.get_vocab() == reward_codec.tokenizer.get_vocab()
    preparation = Preparation(data, sources, policy_codec.tokenizer if same_ids else None)
    report: Report = {}
    if files := sources.data(data.preferences) if data.preferences else labels:
        report |= preparation.write_comparisons(reward_codec, files, folder)
    elif data.validation:  # its labels are not made yet
        report |= preparation.check_validation(reward_codec, folder)
    prompts, held_out = preparation.write_prompts(policy_codec, folder)
    if data.texts:
        report |= preparation.write_texts(policy_codec, held_out, config.rewards_in_texts, folder)
    return report | prompts
