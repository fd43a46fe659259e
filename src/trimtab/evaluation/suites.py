"""Read the prompts of `evaluate.suites`, and find what is wrong with the gate's settings before any work."""

from collections.abc import Sequence

from trimtab.config.schema import Config
from trimtab.data.codec import Codec
from trimtab.data.content import Prompt
from trimtab.data.records import Reader
from trimtab.data.rows import blaming
from trimtab.data.sources import Sources
from trimtab.data.truncation import fit_prompts
from trimtab.errors import InputError
from trimtab.models.lineage import Origin
from trimtab.models.policy import Policy
from trimtab.models.roles import original_model
from trimtab.sampling.sampler import Samples, sample
from trimtab.scorers.loading import Scorers
from trimtab.training.randomness import generator


def read_suites(config: Config, sources: Sources) -> dict[str, list[Prompt]]:
    if not config.evaluate.suites:
        return {}
    data = config.data
    codec = Codec.of(original_model(config.model, data, sources, weights=False), data)
    reader = Reader.of(data, codec.tokenizer)
    suites: dict[str, list[Prompt]] = {}
    for name, suite in config.evaluate.suites.items():
        suites[name] = []
        for row in reader.rows(sources.data(suite.prompts)):
            content, columns = reader.prompt(row), reader.other_columns(row)
            with blaming(row):
                suites[name].append(codec.prompt(content, columns=columns))
        if not suites[name]:
            raise InputError(f"evaluate.suites.{name}: {suite.prompts} has no prompts. Add some, or remove the suite.")
        limit = codec.room_for_prompt(config.generation.max_new_tokens, data.max_length)
        suites[name] = fit_prompts(codec, suites[name], limit, f"evaluate.suites.{name}")
    return suites


def answer(policy: Policy, prompts: Sequence[Prompt], max_length: int, seed: object) -> Samples:
    """Sample with the policy's own tokenizer and templates, which need not be this run's."""
    limit = policy.codec.room_for_prompt(policy.generation.max_new_tokens, max_length)
    encoded = [policy.codec.prompt(prompt.content, limit, prompt.columns) for prompt in prompts]
    return sample(policy, encoded, generator("answer", seed))


def check_gate(config: Config, sources: Sources) -> None:
    for name, prompts in read_suites(config, sources).items():
        scorer, columns = config.evaluate.suites[name].scorer, {name for each in prompts for name in each.columns}
        scorer.check(Scorers(sources))
        for needed in sorted(scorer.needed_columns(Scorers(sources))):
            if needed.casefold() not in map(str.casefold, columns):
                raise InputError(
                    f"evaluate.suites.{name}: its scorer needs the column {needed}, but the other columns of its "
                    f"prompts are: {', '.join(sorted(columns)) or 'none'}. Add it there, or mend the name."
                )
    limits = config.promote.limits if config.promote else {}
    bounds_drift = any(name.removeprefix("evaluate/").startswith("kl_original") for name in limits)
    if bounds_drift and not (config.data.demonstrations or Origin.read(sources.model(config.model, weights=False))):
        raise InputError(
            "promote.limits: this run will not measure kl_original, since it starts from a model that trimtab has not "
            "tuned, and has no demonstrations. Use kl."
        )
