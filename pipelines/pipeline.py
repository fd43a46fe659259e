"""The one graph. `make pipeline` compiles it, and each component, to the YAML files that are committed."""

from pathlib import Path

from kfp import compiler, dsl

from components import COMPONENTS, finish, identifier, start
from trimtab.stages.catalog import STAGES


def task(component, config, **inputs):
    made = component(config=config, execution=dsl.PIPELINE_JOB_ID_PLACEHOLDER, **inputs)
    return made.set_caching_options(False)  # KFP's cache cannot see new data behind an old URI


# A pipeline of its own, since KFP's local runner can branch on an input but not on a container's output.
@dsl.pipeline
def stages(config: str, pending: bool):
    with dsl.If(pending == True, name="something is new"):  # noqa: E712
        tasks = {}
        for name, stage in STAGES.items():
            upstream = {identifier(other): tasks[other].output for other in stage.upstream}
            # One stage runs at a time, even where two are independent, so a run has a single cause of failure.
            tasks[name] = task(COMPONENTS[name], config, **upstream).after(*tasks.values())


@dsl.pipeline(name="trimtab")
def pipeline(config: str, overrides: str = "", until: str = ""):
    """Tune a language model to a reward."""
    with dsl.ExitHandler(task(finish, config), name="run"):
        pending = task(start, config, overrides=overrides, until=until).output
        stages(config=config, pending=pending).set_caching_options(False)


def compile_all(root: Path) -> list[Path]:
    targets = {Path("src/trimtab/backends/pipeline.yaml"): pipeline}
    targets |= {Path("components", identifier(name), "component.yaml"): each for name, each in COMPONENTS.items()}
    for path, source in targets.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        compiler.Compiler().compile(source, str(root / path))
    return list(targets)


if __name__ == "__main__":
    compile_all(Path(__file__).parent.parent)
