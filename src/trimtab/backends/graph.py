"""The compiled pipeline (KFP's IR), which ships in the package, cut down to what a config needs."""

import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from functools import cache
from graphlib import TopologicalSorter
from importlib.resources import files
from typing import Any

import yaml

from trimtab.config.schema import Config
from trimtab.errors import TrimtabError
from trimtab.stages.catalog import STAGES, stages_of

Json = dict[str, Any]

RUN_ID = "{{$.pipeline_job_uuid}}"
EXECUTOR_INPUT = "{{$}}"
AFTER_ALL = "ALL_UPSTREAM_TASKS_COMPLETED"  # the trigger of an exit handler
_PLACEHOLDER = re.compile(r"\{\{\$\.(inputs|outputs)\.(parameters|artifacts)\['(\w+)'\](?:\.\w+)?\}\}")
_CONDITION = re.compile(r"inputs\.parameter_values\['([\w-]+)'\] == true")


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
            for name, task in in_order(component["dag"]) if "dag" in component else ():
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
                for key in [key for key in inputs if producer(inputs[key]) == name]:
                    inputs[key] = {"runtimeValue": {"constant": ""}}


def in_order(dag: Json) -> list[tuple[str, Json]]:
    tasks = dag["tasks"]
    needs = {name: task.get("dependentTasks", []) for name, task in tasks.items()}
    return [(name, tasks[name]) for name in TopologicalSorter(needs).static_order()]


def producer(source: Json) -> str | None:
    return source.get("taskOutputParameter", {}).get("producerTask")


def parameters(component: Json, side: str = "input") -> Json:
    return component.get(f"{side}Definitions", {}).get("parameters", {})


def defaults(component: Json) -> Json:
    return {name: spec["defaultValue"] for name, spec in parameters(component).items() if "defaultValue" in spec}


def artifacts(component: Json) -> list[str]:
    return list(component.get("outputDefinitions", {}).get("artifacts", {}))


def condition(task: Json) -> str | None:
    """The input that must be true for the task to run, if there is one."""
    if not (written := task.get("triggerPolicy", {}).get("condition")):
        return None
    if not (match := _CONDITION.fullmatch(written)):
        raise unknown(f"the condition {written}")
    return match[1]


def is_exit_handler(task: Json) -> bool:
    return task.get("triggerPolicy", {}).get("strategy") == AFTER_ALL


def command_line(container: Json, inputs: Mapping[str, str], outputs: str) -> list[str]:
    """With its placeholders filled in. Each output is a file in the folder `outputs`."""

    def filled(word: str) -> str:
        if match := _PLACEHOLDER.fullmatch(word):
            return inputs[match[3]] if match[1] == "inputs" else f"{outputs}/{match[3]}"
        if word == EXECUTOR_INPUT:
            return "{}"  # only KFP has one
        if "{{" in word or word.startswith("{"):
            raise unknown(f"the placeholder {word}")
        return word

    return [filled(word) for word in container["command"] + container.get("args", [])]


def unknown(construct: str) -> TrimtabError:
    return TrimtabError(f"The pipeline uses {construct}, which trimtab cannot run or translate.")
