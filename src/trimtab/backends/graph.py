"""The compiled pipeline (KFP's IR), which ships in the package, cut down to what a config needs."""

import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from functools import cache
from importlib.resources import files
from typing import Any

import yaml

from trimtab.config.schema import Config
from trimtab.stages.catalog import STAGES, stages_of

Json = dict[str, Any]

EXECUTOR_INPUT = "{{$}}"
_PLACEHOLDER = re.compile(r"\{\{\$\.(inputs|outputs)\.(parameters|artifacts)\['(\w+)'\](?:\.\w+)?\}\}")


@cache
def _shipped_ir() -> Json:
    return yaml.load(files(__package__).joinpath("pipeline.yaml").read_bytes(), yaml.CSafeLoader)


class Graph:
    def __init__(self, ir: Json | None = None) -> None:
        self.ir: Json = ir or deepcopy(_shipped_ir())

    @classmethod
    def of(cls, config: Config, until: str = "") -> "Graph":
        graph, needed = cls(), stages_of(config, until)
        for name in STAGES.keys() - needed.keys():
            graph._remove(name)
        return graph

    def containers(self) -> Iterator[tuple[Json, str, Json]]:
        """Each task that runs a container: its DAG, its name, and the task."""
        for component in (self.ir["root"], *self.ir["components"].values()):
            for name, task in component.get("dag", {}).get("tasks", {}).items():
                if "executorLabel" in self.component(task):
                    yield component["dag"], name, task

    def component(self, task: Json) -> Json:
        return self.ir["components"][task["componentRef"]["name"]]

    def container(self, component: Json) -> Json:
        return self.ir["deploymentSpec"]["executors"][component["executorLabel"]]["container"]

    def _remove(self, name: str) -> None:
        """Tasks that took its output get an empty string. KFP's driver fails on an input that is left out."""
        [(dag, task)] = [(dag, task) for dag, own, task in self.containers() if own == name]
        del self.ir["deploymentSpec"]["executors"][self.component(task)["executorLabel"]]
        del self.ir["components"][task["componentRef"]["name"]], dag["tasks"][name]
        for other in dag["tasks"].values():
            if name in other.get("dependentTasks", []):
                other["dependentTasks"].remove(name)
                inputs = other["inputs"]["parameters"]
                for key, source in inputs.items():
                    if source.get("taskOutputParameter", {}).get("producerTask") == name:
                        inputs[key] = {"runtimeValue": {"constant": ""}}


def parameters(component: Json, side: str = "input") -> Json:
    return component.get(f"{side}Definitions", {}).get("parameters", {})


def defaults(component: Json) -> Json:
    return {name: spec["defaultValue"] for name, spec in parameters(component).items() if "defaultValue" in spec}


def command_line(container: Json, inputs: Mapping[str, str], outputs: str) -> list[str]:
    """With its placeholders filled in. Each output is a file in the folder `outputs`."""

    def filled(word: str) -> str:
        if match := _PLACEHOLDER.fullmatch(word):
            return inputs[match[3]] if match[1] == "inputs" else f"{outputs}/{match[3]}"
        return "{}" if word == EXECUTOR_INPUT else word  # only KFP has one

    return [filled(word) for word in container["command"] + container.get("args", [])]
