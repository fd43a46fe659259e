"""What is derived from the source is fresh, and imports point one way."""

import ast
import sys

from docs import reference
from pipelines.pipeline import compile_all
from tests.project import ROOT

CORE = ("models", "methods", "training", "evaluation")


def imports(package):
    nodes = [
        node for path in (ROOT / "src/trimtab" / package).glob("*.py") for node in ast.walk(ast.parse(path.read_text()))
    ]
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    return names + [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]


def test_the_compiled_pipeline_and_components_are_fresh(tmp_path):
    def content(path):
        return [line for line in path.read_text().splitlines() if not line.startswith("sdkVersion")]

    for path in compile_all(tmp_path):
        assert content(ROOT / path) == content(tmp_path / path), "run `make pipeline`"


def test_the_config_reference_is_fresh():
    assert reference.PAGE.read_text() == reference.page(), "run `make pipeline`"


def test_the_training_core_needs_only_torch_transformers_and_peft():
    names = {name for package in CORE for name in imports(package)}
    outside = {name.partition(".")[0] for name in names} - sys.stdlib_module_names
    assert outside == {"trimtab", "torch", "transformers", "peft", "safetensors", "jinja2"}
    own = {name.split(".")[1] for name in names if name.startswith("trimtab.")}
    assert own <= {*CORE, "errors", "setting", "versions"}


def test_imports_point_down():
    layers = [
        ("cli",),
        ("operations",),
        ("orchestration",),
        ("stages", "reporting"),
        ("config", "store", "tracking", "data", "scorers"),
    ]
    for depth, layer in enumerate(layers):
        above = {f"trimtab.{package}" for higher in layers[:depth] for package in higher}
        assert not {".".join(name.split(".")[:2]) for package in layer for name in imports(package)} & above
