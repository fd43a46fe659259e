from kfp import dsl

from components import step


@dsl.container_component
def finish(config: str, execution: str, report: dsl.Output[dsl.HTML], metrics: dsl.Output[dsl.Metrics]):
    """Write the report and close the MLflow run, however the other steps ended."""
    outputs = ["--report", report.path, "--metrics", metrics.path]
    outputs += ["--executor-output", dsl.PIPELINE_TASK_EXECUTOR_OUTPUT_PATH_PLACEHOLDER]
    return step(["finish"], config, execution, *outputs)
