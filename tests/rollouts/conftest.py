from pathlib import Path

import pytest

from tests.rollouts.agents import save_agent
from trimtab.config.core import Generation
from trimtab.config.environment import EnvironmentSettings
from trimtab.config.reading import checked
from trimtab.config.registry import SAMPLERS
from trimtab.data.content import Prompt
from trimtab.data.sources import Sources
from trimtab.models.policy_files import frozen_policy
from trimtab.rollouts.environment import Environment
from trimtab.rollouts.source import RolloutSource
from trimtab.training.randomness import generator


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    return save_agent(tmp_path_factory.mktemp("agent"))


@pytest.fixture
def world(tmp_path):
    """`world(tools=[...])` is an environment, whose files lie beside this one."""

    def make(max_length=None, **settings):
        settings = checked(EnvironmentSettings, settings, "environment", Path(__file__).parent)
        return Environment.of(settings, Sources(tmp_path, ""), max_length)

    return make


@pytest.fixture
def play(agent, monkeypatch):
    """`play(environment, rows)` returns the rollouts of a policy that follows each row's script."""
    monkeypatch.setitem(SAMPLERS, "scripted", "tests.rollouts.agents:Scripted")
    policy = frozen_policy(agent, "{prompt}", Generation(max_new_tokens=256, engine="scripted"), "fp32")

    def rollouts(environment, rows, scorers=None, **options):
        prompts = [Prompt(row, []) if isinstance(row, str) else Prompt(row[0], [], row[1]) for row in rows]
        source = RolloutSource(policy.generation, scorers or {}, environment=environment, **options)
        return source.score(source.sample(policy, prompts, generator(0)))[0]

    rollouts.codec = policy.codec
    return rollouts
