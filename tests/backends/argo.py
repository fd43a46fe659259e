"""Runs a WorkflowTemplate as Argo documents it: tags are filled in, and each container starts in an empty folder."""

import base64
import json
import os
import re
import tempfile
import uuid
from graphlib import TopologicalSorter
from pathlib import Path
from unittest.mock import patch

TAG = re.compile(r"\{\{\s*(.*?)\s*\}\}")


ESCAPING = re.compile(r"=sprig\.replace\('\$', '\$\$', ([\w.]+)\)")
ONCE = re.compile(r"=workflow\.outputs\?\.parameters\?\.\['([\w-]+)'\] == 'yes' \? '(\w+)' : '(\w+)'")
ENCODING = re.compile(r"=sprig\.b64enc\(([\w.]+)\)")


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
        self.globals |= {"workflow.uid": str(uuid.uuid4()), "workflow.namespace": "team"}
        self.started, self.trials, self.outputs = [], [], {}

    def run(self, failures=None):
        """`failures` are the failed nodes that Argo tells the exit handler of."""
        work = self.template(self.spec["entrypoint"], {})
        self.globals["workflow.failures"] = json.dumps(json.dumps(failures))
        return self.template(self.spec["onExit"], {}) is not None and work is not None

    def terminate(self):
        """Run it without its exit handler."""
        self.template(self.spec["entrypoint"], {})

    def template(self, name, given):
        """Its outputs, or None if it failed."""
        template, scope = self.templates[name], dict(self.globals)
        declared = by_name(template.get("inputs", {}).get("parameters", []))
        values = {key: given[key] if key in given else declared[key]["default"] for key in declared | given}
        scope |= {f"inputs.parameters.{declared[key]['name']}": value for key, value in values.items()}
        if "suspend" in template or "timeout" in template:  # only a live controller can run these
            self.trials += [name] if "timeout" in template else []
            self.globals |= {f"{name.removesuffix('-pod')}-ran": "yes"} if "timeout" in template else {}
            return {}
        if "steps" in template:
            return self.steps(template["steps"], scope)
        return self.dag(by_name(template["dag"]["tasks"]), scope) if "dag" in template else self.pod(template, scope)

    def steps(self, groups, scope):
        ended = (self.dag({step["name"]: step}, scope) for group in groups for step in group)
        return None if None in ended else {}

    def dag(self, tasks, scope):
        visible = {}  # a task sees the outputs of its ancestors only
        for name in TopologicalSorter({name: needs(task) for name, task in tasks.items()}).static_order():
            task = tasks[name]
            visible[name] = own = {key: value for other in needs(task) for key, value in visible[other].items()}
            if filled(task.get("when", "true == true"), scope | own) != "true == true":
                continue
            arguments = task.get("arguments", {}).get("parameters", [])
            given = {each["name"]: filled(each["value"], scope | own) for each in arguments}
            if (outputs := self.template(task["template"], given)) is None:
                return None
            own |= {f"tasks.{name}.outputs.parameters.{key}": value for key, value in outputs.items()}
        return {}

    def pod(self, template, scope):
        self.started.append(template["name"].removeprefix("comp-"))
        given = [each for each in template["container"]["env"] if "value" in each]  # the others are a pod's fields
        env = {each["name"]: expanded(filled(each["value"], scope)) for each in given}
        with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, env):
            words = template["container"]["command"] + template["container"]["args"]
            if not self.launch(
                [expanded(filled(re.sub("^/tmp", folder, word), scope)) for word in words], Path(folder)
            ):
                return None
            outputs = {}
            for each in template["outputs"]["parameters"]:
                outputs[each["name"]] = Path(re.sub("^/tmp", folder, each["valueFrom"]["path"])).read_text()
                if "globalName" in each:
                    self.outputs[each["globalName"]] = outputs[each["name"]]
            return outputs


def filled(text, scope):
    def value(tag):
        if once := ONCE.fullmatch(tag[1]):
            return once[2] if once[1] in scope else once[3]
        if encoding := ENCODING.fullmatch(tag[1]):
            return base64.b64encode(scope[encoding[1]].encode()).decode()
        escaping = ESCAPING.fullmatch(tag[1])
        found = scope[escaping[1]].replace("$", "$$") if escaping else scope[tag[1]]
        assert "{{" not in found, "Argo would read this value as a template again"
        return found

    return TAG.sub(value, text)


def expanded(text):
    """As the kubelet does with a container's arguments and variables."""
    return re.sub(r"\$\$|\$\((\w+)\)", lambda found: os.environ.get(found[1], found[0]) if found[1] else "$", text)
