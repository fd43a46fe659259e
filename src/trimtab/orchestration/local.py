"""Walk the compiled pipeline on this computer, running each component's own command line."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from trimtab.errors import Stopped
from trimtab.orchestration.graph import (
    RUN_ID,
    Graph,
    Json,
    command_line,
    condition,
    defaults,
    in_order,
    is_exit_handler,
    parameters,
    unknown,
)

Values = dict[str, str]


@dataclass(frozen=True)
class LocalRunner:
    graph: Graph
    execution: str
    launch: Callable[[list[str]], object]  # runs a command line, and raises if it fails

    def run(self, **arguments: str) -> None:
        self._component(self.graph.ir["root"], arguments)

    def _component(self, component: Json, given: Values) -> Values:
        inputs = defaults(component) | given
        if "dag" in component:
            self._dag(component["dag"], inputs)
            return {}
        with tempfile.TemporaryDirectory() as folder:
            self.launch(command_line(self.graph.container(component), inputs, folder))
            return {name: (Path(folder) / name).read_text("utf-8") for name in parameters(component, "output")}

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
                outputs[name] = self._component(self.graph.component(task), given)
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
