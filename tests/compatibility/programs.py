"""A user's Python programs, written from docs/python.md. A release and the current code each run them."""

import dataclasses
import inspect

import trimtab
from tests.tiny import share_of_vowels

PROMPTS = ["the food", "we"]


def tune(model, folder, settings):
    """Tune and save a model. Return its responses, and each event's class and fields."""
    events = []
    tuned = trimtab.tune(model, PROMPTS, subscribers=[events.append], **settings)
    tuned.save(folder)
    assert all(type(event) is getattr(trimtab, type(event).__name__) for event in events)
    return tuned.generate(PROMPTS, samples=4), [(type(event).__name__, dataclasses.asdict(event)) for event in events]


def generate(policy, options):
    """Load a model, and return its greedy responses with each set of options. They follow from its weights alone."""
    tuned = trimtab.load(policy)
    assert tuned.model.config.vocab_size == len(tuned.tokenizer)
    best_of = {"best_of": 3, "reward": share_of_vowels}
    assert len(tuned.generate(PROMPTS, samples=4, **best_of)) == 8
    return [tuned.generate(PROMPTS, temperature=0, **each) for each in options]


def public_names():
    """Return a fact for each public name, for each public class that it derives from, and for each parameter."""
    members = {name: getattr(trimtab, name) for name in trimtab.__all__}
    facts = {(name, base) for name in members for base in members if _derives(members[name], members[base])}
    members |= {f"TunedModel.{name}": each for name, each in inspect.getmembers(trimtab.TunedModel) if name[0] != "_"}
    for name in ("TunedModel.load", "TunedModel.from_tuning"):  # The docs do not name them.
        members.pop(name, None)
    for name, member in members.items():
        facts.add((name,))
        if inspect.isfunction(member) or dataclasses.is_dataclass(member):
            for position, parameter in enumerate(inspect.signature(member).parameters.values()):
                place = position if parameter.kind == parameter.POSITIONAL_OR_KEYWORD else parameter.kind.name
                facts.add((name, parameter.name, place, parameter.default is parameter.empty))
    return facts


def _derives(member, base):
    return inspect.isclass(member) and inspect.isclass(base) and issubclass(member, base)
