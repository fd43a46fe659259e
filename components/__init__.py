"""The pipeline's container components. Each is one command line of `trimtab step`.

`make pipeline` compiles each to NAME/component.yaml, which other pipelines can load.
"""

from inspect import Parameter, Signature

from kfp import dsl

from trimtab import __version__
from trimtab.stages.catalog import STAGES

IMAGE = f"trimtab:{__version__}"  # `trimtab compile` puts platform.image in its place


def identifier(name):
    return name.replace("-", "_")


def step(words, config, execution, *arguments):
    return dsl.ContainerSpec(
        image=IMAGE,
        command=["trimtab", "step", *words],
        args=["--config", config, "--execution", execution, *arguments],
    )


@dsl.container_component
def start(config: str, execution: str, pending: dsl.OutputPath(bool), overrides: str = "", until: str = ""):
    """Pin the inputs, open the MLflow run, and say whether a stage has work to do."""
    return step(["start"], config, execution, "--pending", pending, "--overrides", overrides, "--until", until)


@dsl.container_component
def finish(
    config: str,
    execution: str,
    report: dsl.Output[dsl.HTML],
    metrics: dsl.Output[dsl.Metrics],
    verdict: dsl.OutputPath(str),
    outcome: dsl.OutputPath(str),
):
    """Write the report and close the MLflow run, however the other steps ended."""
    outputs = ["--report", report.path, "--metrics", metrics.path, "--verdict", verdict, "--outcome", outcome]
    # KFP's launcher does not fill the placeholder for the executor's output file, but its input names that file.
    outputs += ["--executor-input", dsl.PIPELINE_TASK_EXECUTOR_INPUT_PLACEHOLDER]
    return step(["finish"], config, execution, *outputs)


def stage_component(stage):
    """Return a stage's component. It takes the URI of each upstream stage, and gives its own."""

    def container(config, execution, uri, *upstream):
        pairs = [word for pair in zip(stage.upstream, upstream, strict=True) for word in pair]
        return step(["stage", stage.name], config, execution, "--uri", uri, *pairs)

    # KFP reads a component's name, description and inputs from its function.
    kind, required = Parameter.POSITIONAL_OR_KEYWORD, {"config": str, "execution": str, "uri": dsl.OutputPath(str)}
    inputs = [Parameter(name, kind, annotation=annotation) for name, annotation in required.items()]
    inputs += [Parameter(identifier(name), kind, annotation=str, default="") for name in stage.upstream]
    container.__name__, container.__doc__ = identifier(stage.name), stage.description
    container.__signature__ = Signature(inputs)
    return dsl.container_component(container)


COMPONENTS = {"start": start, **{name: stage_component(stage) for name, stage in STAGES.items()}, "finish": finish}
