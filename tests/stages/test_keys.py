"""A key holds what changes a stage's result, and nothing else. The catalog tells the truth about each stage."""

import os
import signal
from pkgutil import resolve_name

import pytest
import torch
from safetensors.torch import load_file

from tests.project import VOWELS, texts
from trimtab.config.reading import read_config
from trimtab.config.registry import METHODS
from trimtab.data.sources import temporary_sources
from trimtab.errors import InputError
from trimtab.stages.catalog import STAGES, stages_of
from trimtab.stages.keys import Keys
from trimtab.training import loop

TRAINING_MEMORY = ("micro_batch_tokens", "gradient_checkpointing", "checkpoint_every", "fsdp")
MEMORY_ONLY = {"generation.batch_size", "generation.static", "generation.refill"}
MEMORY_ONLY |= {f"{section}.{name}" for section in ("reward", "policy") for name in TRAINING_MEMORY}
CHECKED_AFTERWARDS = {"reward.min_accuracy"}  # it is compared with the stored result


def keys_of(config):
    with temporary_sources(config.tracking_uri) as sources:
        keys, manifests = Keys(config, sources), {}
    for name, upstream in stages_of(config).items():
        manifests[name] = keys.manifest(STAGES[name], {stage: manifests[stage] for stage in upstream})
    return {name: manifest.key for name, manifest in manifests.items()}


def changed_stages(project, *overrides):
    before, after = keys_of(read_config(project.file)), keys_of(read_config(project.file, overrides))
    return [name for name in before if before[name] != after[name]]


def with_each_number_or_flag_changed(project, sections):
    """Yield each such setting's path, and a valid config in which only it differs."""
    values = read_config(project.file).model_dump()
    for path, value in ((f"{name}.{key}", value) for name in sections for key, value in values[name].items()):
        value = None if value == "auto" else value  # either leaves the choice to trimtab
        if not isinstance(value, int | float | None):
            continue
        candidates = (
            [2, 0.5, True] if value is None else [not value] if type(value) is bool else [value * 2, value / 2, 1]
        )
        for candidate in (each for each in candidates if each != value):
            try:
                yield path, read_config(project.file, [f"{path}={candidate}"])
                break
            except InputError:
                continue
        else:
            assert value is None, f"no other value of {path} is valid"  # an unset file or scorer takes no number


@pytest.mark.parametrize("method", METHODS)
def test_every_setting_changes_a_key_unless_it_only_bounds_memory(project, method):
    project.set(policy={"method": method}, evaluate__judge=VOWELS, promote={})
    project.set(data__texts=project.write("texts.jsonl", texts(20)))
    if hasattr(resolve_name(METHODS[method]), "skip_tied_groups"):
        project.set(policy__kl_coef=0)  # without which it is refused
    if "teacher" in resolve_name(METHODS[method]).__dataclass_fields__:
        project.set(policy__teacher=project.config["model"])
    learns_from = resolve_name(METHODS[method]).learns_from
    if learns_from == "feedback":
        project.set(data={"feedback": "pairs.jsonl"})
    sections = ["generation", "policy", *(() if learns_from in ("preferences", "feedback") else ["reward"])]
    if method == next(iter(METHODS)):  # the other sections are the same for every method
        sections += ["data", "normalize", "monitor", "evaluate", "promote"]
    before = keys_of(read_config(project.file))
    is_same = {path: keys_of(config) == before for path, config in with_each_number_or_flag_changed(project, sections)}
    unhashed = {path for path in MEMORY_ONLY | CHECKED_AFTERWARDS if path.partition(".")[0] in sections}
    assert {path for path in is_same if is_same[path]} == unhashed
    assert len(is_same) > 6 * len(sections)


@pytest.mark.parametrize(
    ("override", "stages"),
    [
        ("seed=1", ["train-reward", "normalize", "tune-policy", "evaluate", "promote"]),
        ("generation.stop=[.]", ["normalize", "tune-policy", "evaluate", "promote"]),
        ("policy.schedule=cosine", ["tune-policy", "evaluate", "promote"]),
        ("evaluate.samples=32", ["evaluate", "promote"]),
        ("name=other", ["promote"]),
        ("store=elsewhere", []),
        ("platform={image: other, gpus: 2}", []),
    ],
)
def test_a_setting_changes_only_the_stages_that_depend_on_it(project, override, stages):
    assert changed_stages(project.set(promote={}), override) == stages


def test_a_stopped_run_goes_on_from_its_checkpoint_with_other_memory_settings(project, monkeypatch):
    def weights(stages):
        return load_file(f"{stages['tune-policy']['uri']}/model.safetensors")

    def stop_in_step_three(optimizer, settings, step, update=loop.update):
        if step == 3:
            os.kill(os.getpid(), signal.SIGTERM)
        return update(optimizer, settings, step)

    # Adam would magnify the rounding of gradients that are almost zero.
    project.learning(steps=6, policy__optimizer="sgd", policy__learning_rate=0.1)
    with monkeypatch.context() as patch:
        patch.setattr(loop, "update", stop_in_step_three)
        assert "Stopped after step 3" in project("run").err

    project.set(policy__micro_batch_tokens=32, policy__gradient_checkpointing=True, policy__checkpoint_every=1)
    resumed = project.set(generation__batch_size=5).stages("--until", "tune-policy")
    assert resumed["normalize"]["cached"] and resumed["tune-policy"]["metrics"]["resumed_from"] == 3

    undisturbed = project.stages("--set", "store=undisturbed", "--until", "tune-policy")
    torch.testing.assert_close(weights(resumed), weights(undisturbed), atol=1e-5, rtol=0)


@pytest.mark.slow
def test_every_metric_that_a_limit_may_name_reaches_the_gate(project, models):
    # kl_original needs a model that was itself tuned.
    parent = project.stages("--until", "tune-policy")["tune-policy"]["uri"]
    constraint = {"scorer": {"contains": "e"}, "moment": 0.5, "name": "has_e"}
    policy = {"method": "dpg", "steps": 1, "max_prompts": 1, "calibration_samples": 64, "constraints": [constraint]}
    judge = {"classifier": str(models("bert", labels="no+yes")), "label": "yes"}
    project.set(model=parent, policy=policy, evaluate__judge=judge, monitor__checks=0)

    config = read_config(project.file)
    declared = {stage: STAGES[stage].metrics(config) for stage in stages_of(config)}
    limits = {f"{STAGES[stage].prefix}/{name}": {"max": -1e9} for stage in declared for name in declared[stage]}
    stages = project.set(promote={"limits": limits, "samples": 8}).stages()
    for stage, names in declared.items():
        assert set(names) <= set(stages[stage]["metrics"]), stage
    broken = {reason.split()[0] for reason in stages["promote"]["reasons"] if "above its limit" in reason}
    assert broken == set(limits) and len(limits) > 20
