"""Resources that a release compiled keep working when only their image is replaced."""

import pytest
import yaml

from tests.compatibility.cases import CASES, write_case
from tests.compatibility.engines import run_argo, run_kfp
from tests.project import ROOT, trimtab

pytestmark = pytest.mark.slow

STAGES = ["label", "tokenize", "train-reward", "normalize", "cache-rewards", "tune-policy", "evaluate", "promote"]
# Logged only where they are set or needed, as are the settings of a stage that does not run.
MEMORY = ("micro_batch_tokens", "gradient_checkpointing", "fsdp", "generation.batch_size")


def image_with(run):
    def launch(program, *words):
        result = run(*words)
        assert (program, result.status) == ("trimtab", 0), result.err

    return launch


def interface(file):
    [component] = yaml.safe_load(file.read_text())["components"].values()
    inputs, outputs = component["inputDefinitions"], component["outputDefinitions"]
    return inputs["parameters"], outputs.get("parameters", {}) | outputs.get("artifacts", {})


def test_every_component_keeps_its_inputs_and_outputs(old):
    files = sorted(old.tree.glob("components/*/component.yaml"))
    assert len(files) >= 10
    for file in files:
        (old_inputs, old_outputs), (inputs, outputs) = interface(file), interface(ROOT / file.relative_to(old.tree))
        assert old_inputs.items() <= inputs.items() and old_outputs.items() <= outputs.items(), file.parent.name
        assert all(inputs[added].get("isOptional") for added in inputs.keys() - old_inputs.keys()), file.parent.name


def test_compiled_command_lines_still_run(old, project, models, bucket, mlflow_server):
    write_case(project, CASES["ilql"], models).set(
        data={"texts": "texts.jsonl", "prompts": "prompts.jsonl"},
        label={"scorer": {"contains": ["e"]}, "comparisons": 16},
        promote={"samples": 16},
        store=f"{bucket}/store",
        tracking_uri=mlflow_server.url,
        platform={"image": "trimtab:test"},
    )

    def compiled(target):
        file = project.folder / f"{target}.yaml"
        result = old.trimtab("compile", project.file, "--target", target, "-o", file, "--upload")
        assert result.status == 0, result.err
        return next(yaml.safe_load_all(file.read_text()))

    argo, kfp, scratch, every_step = compiled("argo"), compiled("kfp"), project.folder, ["start", *STAGES, "finish"]
    assert run_argo(argo, image_with(old.trimtab), scratch) == every_step

    for seed, (run, resource) in enumerate([(run_argo, argo), (run_kfp, kfp)], start=1):
        for steps in (every_step, ["start", "finish"]):
            assert run(resource, image_with(trimtab), scratch, overrides=f'{{"seed": {seed}}}') == steps

    runs = project.runs()
    assert [run.info.status for run in runs] == ["FINISHED"] * 5
    assert [run.data.metrics["promote/version"] for run in runs] == [1, 2, 2, 3, 3]
    for kind in ("metrics", "params", "tags"):
        gone = getattr(runs[0].data, kind).keys() - getattr(runs[-2].data, kind).keys()
        assert {
            name for name in gone if not name.startswith(("sft.", "promote/")) and not name.endswith(MEMORY)
        } == set()
