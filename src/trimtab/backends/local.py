"""Walk the compiled pipeline on this computer, in one process, so that torch is imported only once."""

import json
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from trimtab.backends.graph import RUN_ID, Graph, Json, condition, defaults, in_order, is_exit_handler, unknown
from trimtab.config.schema import Config
from trimtab.errors import Stopped, TrimtabError
from trimtab.runtime.execution import Execution, Record
from trimtab.runtime.faults import Failure
from trimtab.runtime.finish import finish_without_store
from trimtab.runtime.parameter import as_parameter, check_forced
from trimtab.runtime.steps import Watcher, finish_step, stage_step, start_step
from trimtab.stages.catalog import STAGES

Values = dict[str, str]


@dataclass(frozen=True)
class LocalRunner:
    graph: Graph
    execution: str
    watch: Watcher

    def run(self, **arguments: str) -> None:
        self._component("root", self.graph.ir["root"], arguments)

    def _component(self, name: str, component: Json, given: Values) -> Values:
        inputs = defaults(component) | given
        if "dag" in component:
            self._dag(component["dag"], inputs)
        elif name == "start":
            return {"pending": json.dumps(start_step(**inputs))}
        elif name == "finish":
            finish_step(**inputs)
        else:
            upstream = {stage: inputs[stage.replace("-", "_")] for stage in STAGES[name].upstream}
            return {"uri": stage_step(name, inputs["config"], inputs["execution"], upstream, self.watch)}
        return {}

    def _dag(self, dag: Json, inputs: Values) -> None:
        outputs: dict[str, Values] = {}
        failures: list[BaseException] = []
        for name, task in in_order(dag):
            if failures and not is_exit_handler(task):
                continue
            given = {key: self._value(source, inputs, outputs) for key, source in task["inputs"]["parameters"].items()}
            if (needed := condition(task)) and given[needed] != "true":
                continue
            try:
                outputs[name] = self._component(name, self.graph.component(task), given)
            except (Exception, Stopped) as failure:
                failures.append(failure)
        if failures:
            raise failures[0]  # the cause, even if the exit handler then failed too

    def _value(self, source: Json, inputs: Values, outputs: dict[str, Values]) -> str:
        match source:
            case {"componentInputParameter": name}:
                return inputs[name]
            case {"taskOutputParameter": {"producerTask": task, "outputParameterKey": name}}:
                return outputs[task][name]
            case {"runtimeValue": {"constant": str(value)}}:
                return self.execution if value == RUN_ID else value
        raise unknown(f"the input {source}")


def run_here(
    config: Config, until: str, processes: int, watch: Watcher, outcome: Record, force: Sequence[str] = ()
) -> None:
    """Run the pipeline. `outcome` is filled in even if the run fails."""
    graph = Graph.of(config, until)
    check_forced(config, force, until)
    execution = Execution(config, f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:8]}")
    try:
        execution.begin(config, processes, force)
    except TrimtabError as fault:
        outcome.update(finish_without_store(execution, Failure.of("start", fault)))
        raise
    try:
        LocalRunner(graph, execution.name, watch).run(config=as_parameter(config.written()), until=until)
    except (Exception, Stopped):
        with suppress(TrimtabError):
            outcome.update(execution.read("outcome"))
        raise
    outcome.update(execution.read("outcome"))
