"""Run compiled pipelines' command lines in the order, and with the values, that Argo and KFP would.

`launch(*words)` runs one container. Each function returns the names of the steps that it ran.
"""

import json
import re
import uuid
from graphlib import TopologicalSorter
from pathlib import Path

from tests.backends.argo import ESCAPING


def run_argo(template, launch, scratch, **arguments):
    spec, started = template["spec"], []
    templates = {each["name"]: each for each in spec["templates"]}
    arguments = _by_name(spec["arguments"]["parameters"], "value") | arguments
    workflow = {f"workflow.parameters.{name}": value for name, value in arguments.items()}
    workflow["workflow.uid"] = str(uuid.uuid4())

    def run(name, given):
        inputs = _by_name(templates[name].get("inputs", {}).get("parameters", []), "default") | given
        scope = workflow | {f"inputs.parameters.{key}": value for key, value in inputs.items()}

        def filled(text):
            """The kubelet undoes the escaping of `$`, so it is left out."""
            return re.sub(r"\{\{(.*?)\}\}", lambda tag: scope[ESCAPING.sub(r"\1", tag[1].strip())], text)

        if container := templates[name].get("container"):
            started.append(name.removeprefix("comp-"))
            root = f"{scratch}/{workflow['workflow.uid']}/{name}"
            launch(*(filled(re.sub("^/tmp", root, word)) for word in container["command"] + container["args"]))
            files = _by_name(templates[name]["outputs"]["parameters"], "valueFrom")
            return {key: Path(re.sub("^/tmp", root, file["path"])).read_text() for key, file in files.items()}

        def arguments_of(task):
            given = _by_name(task.get("arguments", {}).get("parameters", []), "value")
            return {key: filled(text) for key, text in given.items()}

        if "dag" not in templates[name]:  # the exit handler, or a trial of whether a pod can start
            for [step] in templates[name]["steps"] if name == spec["onExit"] else ():
                if step["name"] != "pause":
                    run(step["template"], arguments_of(step))
            return {}

        tasks = {task["name"]: task for task in templates[name]["dag"]["tasks"]}
        needs = {key: re.findall(r"([\w-]+)\.Succeeded", task.get("depends", "")) for key, task in tasks.items()}
        for task in map(tasks.get, TopologicalSorter(needs).static_order()):
            if "when" not in task or filled(task["when"]) == "true == true":
                outputs = run(task["template"], arguments_of(task))
                scope.update({f"tasks.{task['name']}.outputs.parameters.{key}": outputs[key] for key in outputs})
        return {}

    run(spec["entrypoint"], {})
    run(spec["onExit"], {})
    return started


def run_kfp(ir, launch, scratch, **arguments):
    job, started = str(uuid.uuid4()), []

    def run(name, component, given):
        declared = component["inputDefinitions"]["parameters"]
        inputs = {key: parameter.get("defaultValue") for key, parameter in declared.items()} | given
        if "executorLabel" in component:
            started.append(name)
            container = ir["deploymentSpec"]["executors"][component["executorLabel"]]["container"]
            folder = scratch / job / name
            launch(*(_kfp_word(word, inputs, folder) for word in container["command"] + container["args"]))
            return {file.name: file.read_text() for file in folder.iterdir()}

        def value(source):
            if output := source.get("taskOutputParameter"):
                return outputs[output["producerTask"]][output["outputParameterKey"]]
            if "runtimeValue" in source:
                return source["runtimeValue"]["constant"].replace("{{$.pipeline_job_uuid}}", job)
            return inputs[source["componentInputParameter"]]

        tasks, outputs = component["dag"]["tasks"], {}
        needs = {key: task.get("dependentTasks", []) for key, task in tasks.items()}
        for key in TopologicalSorter(needs).static_order():
            values = {parameter: value(source) for parameter, source in tasks[key]["inputs"]["parameters"].items()}
            condition = tasks[key].get("triggerPolicy", {}).get("condition")
            if (
                not condition
                or values[re.fullmatch(r"inputs\.parameter_values\['(.+)'\] == true", condition)[1]] == "true"
            ):
                outputs[key] = run(key, ir["components"][tasks[key]["componentRef"]["name"]], values)
        return {}

    run("root", ir["root"], arguments)
    return started


def _kfp_word(word, inputs, folder):
    if word == "{{$}}":
        return json.dumps({"outputs": {"outputFile": str(folder / "executor-output")}})
    if placeholder := re.fullmatch(r"\{\{\$\.(inputs|outputs)\.\w+(?:\['(\w+)'\].*)?\}\}", word):
        side, name = placeholder.groups()
        return inputs[name] if side == "inputs" else folder / (name or "executor-output")
    return word


def _by_name(entries, field):
    return {entry["name"]: entry.get(field) for entry in entries}
