"""A release's configs, commands and flags are still accepted, and its JSON results keep their keys."""

import json
import re
import shutil

import pytest
import yaml

from tests.compatibility.comparing import assert_keeps_keys
from tests.project import pairs, texts, trimtab

pytestmark = pytest.mark.slow


def schema_facts(schema, node, path="", visiting=()):
    """Yield each key's path with each type and choice. `policy<ppo>.clip` is a key of that method."""
    if (reference := node.get("$ref")) and reference not in visiting:
        yield from schema_facts(schema, schema["$defs"][reference.rpartition("/")[2]], path, (*visiting, reference))
    for branch in node.get("anyOf", []) + node.get("oneOf", []):
        yield from schema_facts(schema, branch, path, visiting)
    for kind in ("items", "additionalProperties"):
        if isinstance(node.get(kind), dict):
            yield from schema_facts(schema, node[kind], f"{path}[]", visiting)
    properties = node.get("properties", {})
    for owner in [f"{path}<{method}>" for method in choices(properties.get("method", {}))] or [path]:
        for key in properties.keys() - {"method"}:
            yield from schema_facts(schema, properties[key], f"{owner}.{key}", visiting)
    yield from ((path, "choice", choice) for choice in choices(node))
    if "type" in node:
        yield path, "type", node["type"]


def choices(node):
    return [node["const"]] if "const" in node else node.get("enum", [])


def flags_in_help(run, *command):
    """Yield the words of each command with each of its flags."""
    panels = run(*command, "--help").out.split("╭─ ")[1:]
    for title, _, rows in (re.sub(r"\x1b\[[\d;]*m", "", panel).partition("\n") for panel in panels):
        if title.startswith("Options"):
            for flags in re.findall(r"^│[ *]+(--[\w-]+)(?: +(--?[\w-]+))?", rows, re.MULTILINE):
                yield from ((command, flag) for flag in flags if flag)
        elif not title.startswith("Arguments"):
            for name in re.findall(r"^│ ([\w-]+)", rows, re.MULTILINE):
                yield from flags_in_help(run, *command, name)


def test_every_config_key_keeps_its_types_and_choices(old):
    old_facts, facts = (set(schema_facts(s, s)) for s in (old.trimtab("schema").json, trimtab("schema").json))
    assert {(".policy<ppo>.clip", "type", "number"), (".label.scorer.contains[]", "type", "string")} <= old_facts
    assert old_facts - facts == set()


def test_every_command_and_flag_is_accepted(old):
    flags = list(flags_in_help(old.trimtab))
    assert {(("compile",), "-o"), (("generate",), "--qrs"), (("step", "finish"), "--executor-output")} <= set(flags)
    # `--help` ends a command before it does any work, but after its flags are parsed.
    for command, flag in flags:
        is_switch = old.trimtab(*command, "--help", flag).status == 0
        assert (trimtab(*command, "--help", flag).status == 0) == is_switch, (command, flag)
        assert is_switch or trimtab(*command, "--help", flag, "1").status == 0, (command, flag)


def test_the_example_configs_are_accepted_as_they_are(old, models, tmp_path):
    folder = shutil.copytree(old.tree / "pipelines", tmp_path / "examples")
    assert old.trimtab("init", folder).status == 0
    # A folder beside the config stands in for the hub model of that name.
    classifier = models("bert", labels="NEGATIVE+POSITIVE")
    for hub_id, model in {
        "distilbert/distilgpt2": models(),
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english": classifier,
        "sentence-transformers/all-MiniLM-L6-v2": classifier,
    }.items():
        shutil.copytree(model, folder / hub_id)
    prompts = [{"prompt": row["prompt"]} for row in pairs(60, seed=2)]
    data = {"preferences.train": pairs(40), "preferences.dev": pairs(20, 1), "prompts": prompts, "texts": texts(40)}
    (folder / "openings.jsonl").write_text("".join(json.dumps(row) + "\n" for row in prompts))
    (folder / "data").mkdir()
    for name, rows in data.items():
        (folder / f"data/{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    configs = sorted(folder.glob("*.yaml"))
    assert len(configs) >= 7
    for config in configs:
        words = ["validate", config]
        if "platform" in yaml.safe_load(config.read_text()):  # Its data lies on servers that do not exist.
            words = ["compile", old.tree / "pipelines" / config.name, "--target", "argo", "-o", tmp_path / "argo.yaml"]
        result, old_result = trimtab(*words, "--json").json, old.trimtab(*words, "--json").json
        assert result["stages"] == old_result["stages"], config.name
        assert_keeps_keys(*(without_what_depends_on_defaults(each) for each in (result, old_result)))


def without_what_depends_on_defaults(result):
    """Which rows are cut or warned of follows from the limits."""
    data = {role: report | {"places": {}, "dropped": {}} for role, report in result.get("data", {}).items()}
    return result | {"data": data, "warnings": []}


def test_json_results_keep_their_keys(old, old_run):
    project, _ = old_run("ppo")
    run_id = project.runs()[0].info.run_id
    other_run_id = old_run("rloo")[0].runs()[0].info.run_id
    for words, status in [
        (["run", project.file, "--set", "promote=null"], 0),
        (["run", project.file, "--set", "policy.no_such_key=1"], 2),
        (["doctor", project.file], 0),
        (["gc", project.file], 0),
        (["compare", run_id, other_run_id, "--config", project.file], 0),
    ]:
        old_result, result = old.trimtab(*words, "--json"), trimtab(*words, "--json")
        assert result.status == old_result.status == status, result.err
        assert_keeps_keys(json.loads(result.out), json.loads(old_result.out))


@pytest.mark.parametrize(("case", "is_registered"), [("ppo", True), ("rloo", False)])
def test_gc_keeps_what_the_release_registered(old, old_run, case, is_registered):
    project, stages = old_run(case)
    words = ("gc", project.file, "--older-than", 0, "--json")
    unused = trimtab(*words).json["unused"]
    assert any(folder in stages["tune-policy"]["uri"] for folder in unused) != is_registered
