"""What is derived from the source is fresh, and imports point one way."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter

import pytest

from benchmarks import gpu_check
from docs import reference
from pipelines.pipeline import compile_all
from tests.project import ROOT
from trimtab.config.registry import METHODS

SOURCE = ROOT / "src/trimtab"
LAYERS = """cli operations backends runtime preflight stages gate evaluation methods rollouts scorers sampling training
models distributed data registry tracking store config""".split()  # noqa: SIM905
HIDE_PIPELINE_PACKAGES = """
import sys
sys.modules.update(dict.fromkeys(["pydantic", "mlflow", "datasets", "kfp", "boto3", "pyarrow", "typer", "matplotlib"]))
"""


def imported_by(node):
    """Every name that a file imports, even inside a function or only for type annotations."""
    imports = [each for each in ast.walk(node) if isinstance(each, ast.ImportFrom)]
    return [f"{each.module}.{alias.name}" for each in imports for alias in each.names]


def words_of_code(tree):
    """The parts of every identifier and import, and every string that is a single word. Prose does not count."""
    for node in ast.walk(tree):
        names = [getattr(node, field, None) for field in ("id", "attr", "name", "arg", "module", "value")]
        for name in (name for name in names if isinstance(name, str) and " " not in name):
            yield from (word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name))


def test_the_compiled_pipeline_and_components_are_fresh(tmp_path):
    def content(path):
        return [line for line in path.read_text().splitlines() if not line.startswith("sdkVersion")]

    for path in compile_all(tmp_path):
        assert content(ROOT / path) == content(tmp_path / path), "run `make pipeline`"


def test_the_config_reference_is_fresh():
    assert reference.PAGE.read_text() == reference.page(), "run `make pipeline`"


@pytest.mark.slow
def test_the_training_core_runs_without_the_pipelines_packages():
    folders = ("training", "models", "sampling", "distributed")
    files = [*SOURCE.glob("methods/*/learner.py"), *(path for name in folders for path in SOURCE.glob(f"{name}/*.py"))]
    files.remove(SOURCE / "models/roles.py")  # it reads a whole config
    modules = [".".join(path.relative_to(SOURCE.parent).with_suffix("").parts) for path in files]
    code = f"{HIDE_PIPELINE_PACKAGES}\nfor name in sys.argv[1:]: __import__(name)"
    command = [sys.executable, "-c", code, *modules, "trimtab.evaluation.monitor", "trimtab.tuned"]
    subprocess.run(command, cwd=SOURCE.parent, check=True)


@pytest.mark.slow
def test_gpu_check_collects_its_tests_without_the_pipelines_packages():
    recipe = " ".join(gpu_check.PARTS.values())
    code = f"{HIDE_PIPELINE_PACKAGES}\nimport pytest; sys.exit(pytest.main(sys.argv[1:]))"
    command = [sys.executable, "-c", code, "--collect-only", "-qq", *re.findall(r"tests/\S+", recipe)]
    subprocess.run(command, cwd=ROOT, check=True)


def test_imports_point_down():
    assert {path.parent.name for path in SOURCE.glob("*/__init__.py")} == set(LAYERS)
    for depth, layer in enumerate(LAYERS):
        above = tuple(f"trimtab.{name}." for name in LAYERS[:depth])
        for path in (SOURCE / layer).rglob("*.py"):
            assert not [name for name in imported_by(ast.parse(path.read_text())) if name.startswith(above)], path


def test_no_import_goes_in_a_circle():
    paths = {".".join(path.relative_to(SOURCE.parent).with_suffix("").parts): path for path in SOURCE.rglob("*.py")}
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    needs = {
        module: {
            name if name in paths else name.rpartition(".")[0] for name in imported_by(ast.parse(path.read_text()))
        }
        for module, path in paths.items()
    }
    assert paths.keys() <= set(TopologicalSorter(needs).static_order())  # a circle raises CycleError, which names it


@pytest.mark.parametrize("method", METHODS)
def test_only_its_own_folder_and_its_registration_name_a_method(method):
    naming = {path for path in SOURCE.rglob("*.py") if method in words_of_code(ast.parse(path.read_text()))}
    others = {path for path in naming if not path.with_suffix("").is_relative_to(SOURCE / "methods" / method)}
    others -= {SOURCE / "config/columns.py"}  # other tools' column names, such as `kto_tag`
    others -= {SOURCE / "cli/local.py", SOURCE / "operations/recipes.py"} if method == "distill" else set()  # a recipe
    assert others == {SOURCE / "config/registry.py"}
