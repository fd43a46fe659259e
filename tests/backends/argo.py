"""Runs a WorkflowTemplate as Argo documents it: tags are filled in, and each container starts in an empty folder."""

import re
import tempfile
import uuid
from graphlib import TopologicalSorter
from pathlib import Path

TAG = re.compile(r"\{\{\s*(.*?)\s*\}\}")


def needs(task):
    return re.findall(r"([\w-]+)\.Succeeded", task.get("depends", ""))


def by_name(entries):
    return {entry["name"]: entry for entry in entries}


class Workflow:
    """`launch(command, folder)` runs a container, and says whether it succeeded. A bad reference is a KeyError."""

    def __init__(self, spec, launch, **arguments):
        self.spec, self.templates, self.launch = spec, by_name(spec["templates"]), launch
        given = {each["name"]: each["value"] for each in spec["arguments"]["parameters"]} | arguments
        self.globals = {f"workflow.parameters.{name}": value for name, value in given.items()}
        self.globals["workflow.uid"], self.started = str(uuid.uuid4()), []

    def run(self):
        outcomes = [self.template(self.spec[key], {}) for key in ("entrypoint", "onExit")]
        return None not in outcomes

    def template(self, name, given):
        """Its outputs, or None if it failed."""
        template, scope = self.templates[name], dict(self.globals)
        declared = by_name(template.get("inputs", {}).get("parameters", []))
        values = {key: given[key] if key in given else declared[key]["default"] for key in declared | given}
        scope |= {f"inputs.parameters.{declared[key]['name']}": value for key, value in values.items()}
        return self.dag(by_name(template["dag"]["tasks"]), scope) if "dag" in template else self.pod(template, scope)

    def dag(self, tasks, scope):
        visible = {}  # a task sees the outputs of its ancestors only
        for name in TopologicalSorter({name: needs(task) for name, task in tasks.items()}).static_order():
            task = tasks[name]
            visible[name] = own = {key: value for other in needs(task) for key, value in visible[other].items()}
            if filled(task.get("when", "true == true"), scope | own) != "true == true":
                continue
            given = {each["name"]: filled(each["value"], scope | own) for each in task["arguments"]["parameters"]}
            if (outputs := self.template(task["template"], given)) is None:
                return None
            own |= {f"tasks.{name}.outputs.parameters.{key}": value for key, value in outputs.items()}
        return {}

    def pod(self, template, scope):
        self.started.append(template["name"].removeprefix("comp-"))
        with tempfile.TemporaryDirectory() as folder:
            words = template["container"]["command"] + template["container"]["args"]
            paths = {each["name"]: each["valueFrom"]["path"] for each in template["outputs"]["parameters"]}
            if not self.launch([filled(re.sub("^/tmp", folder, word), scope) for word in words], Path(folder)):
                return None
            return {name: Path(re.sub("^/tmp", folder, path)).read_text() for name, path in paths.items()}


def filled(text, scope):
    def value(tag):
        assert "{{" not in scope[tag[1]], "Argo would read this value as a template again"
        return scope[tag[1]]

    return TAG.sub(value, text)
