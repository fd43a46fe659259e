"""A namespace with `infra/dev` in it, and the workflows that run there."""

import json
import os
import re
import subprocess
import time
from contextlib import ExitStack, contextmanager

from tests.project import ROOT, Project
from tests.servers import Server, free_port, needed
from trimtab.tracking.server import connect

PATIENCE = float(os.environ.get("TRIMTAB_CLUSTER_PATIENCE", 900))  # seconds, for any one wait
OURS = "trimtab/cluster-check"
SERVERS = {"s3": (9000, "/minio/health/cluster"), "mlflow": (5000, "/health")}


def wait_for(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (met := condition()):
        assert time.monotonic() < deadline, f"waited {seconds:.0f} s in vain"
        time.sleep(2)
    return met


class Namespace:
    def __init__(self, name, image, folder):
        self.name, self.image, self.forwards = name, image, {}
        self.command = [needed("kubectl"), f"--namespace={name}"]
        for server, (port, health) in SERVERS.items():
            local = free_port()
            command = [*self.command, "port-forward", f"deployment/{server}", f"{local}:{port}"]
            self.forwards[server] = Server(folder, local, command, health)

    def kubectl(self, *words, given=None):
        result = subprocess.run([*self.command, *map(str, words)], input=given, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def get(self, *words):
        return json.loads(self.kubectl("get", *words, "--ignore-not-found", "--output=json") or "{}")

    def create(self):
        """Return whether it had to be created."""
        if self.get("namespace", self.name):
            return False
        self.kubectl("create", "namespace", self.name)
        self.kubectl("label", "namespace", self.name, "pod-security.kubernetes.io/enforce=restricted")
        return True

    def install(self):
        secret = self.get("secret", "trimtab")
        assert not secret or OURS in secret["metadata"].get("labels", {}), f"{self.name} holds a real trimtab Secret"
        manifests = self.kubectl("kustomize", ROOT / "infra/dev")
        self.kubectl("apply", "-f", "-", given=re.sub(r"registry\.example/trimtab:\S+", self.image, manifests))
        self.kubectl("label", "--overwrite", "secret", "trimtab", f"{OURS}=true")
        for server in SERVERS:
            self.kubectl("rollout", "status", f"deployment/{server}", f"--timeout={PATIENCE}s")

    def start(self, spec):
        resource = {"apiVersion": "argoproj.io/v1alpha1", "kind": "Workflow", "metadata": {"generateName": "by-hand-"}}
        name = self.kubectl("create", "-f", "-", "--output=name", given=json.dumps(resource | {"spec": spec}))
        return Workflow(self, name.strip().partition("/")[2])

    def forwarding(self):
        stack = ExitStack()
        for forward in self.forwards.values():
            stack.enter_context(forward)
        return stack

    @contextmanager
    def cut_off(self, server):
        """Take a server's Service away, and restart it to end its open connections. Its volume is kept."""

        def point_service_at(app):
            self.kubectl("patch", "service", server, "--patch", json.dumps({"spec": {"selector": {"app": app}}}))

        self.forwards[server].stop()
        point_service_at("nothing")
        try:
            # Its status means nothing, since it ends with the container.
            subprocess.run([*self.command, "exec", f"deployment/{server}", "--", "sh", "-c", "kill 1"], check=False)
            yield
        finally:
            point_service_at(server)
            self.kubectl("wait", "--for=condition=Ready", "pod", f"--selector=app={server}", f"--timeout={PATIENCE}s")
            self.forwards[server].start()


class Workflow:
    def __init__(self, namespace, name):
        self.namespace, self.name = namespace, name

    @property
    def status(self):
        return self.namespace.get("workflow", self.name).get("status", {})

    def wait(self, seconds=PATIENCE):
        """Return its last status."""
        return wait_for(lambda: (status := self.status).get("finishedAt") and status, seconds)

    def output(self, name):
        return next(each["value"] for each in self.wait()["outputs"]["parameters"] if each["name"] == name)

    @property
    def outcome(self):
        return json.loads(self.output("outcome"))

    def nodes(self):
        """Return the nodes of its pods by name, such as `tokenize(0)` for that step's first attempt."""
        nodes = sorted(self.status.get("nodes", {}).values(), key=lambda node: node["startedAt"])
        return {node["displayName"]: node for node in nodes if node["type"] == "Pod"}

    def attempts(self):
        return [name for name in self.nodes() if name.endswith(")")]

    def pods(self, *selectors):
        return self.namespace.get("pods", f"-lworkflows.argoproj.io/workflow={self.name}", *selectors).get("items", [])

    def pod(self, attempt):
        """Wait until the pod of that attempt has started, and return its name."""

        def started():
            assert not self.status.get("finishedAt") or attempt in self.nodes(), self.nodes()
            for pod in self.pods("--field-selector=status.phase!=Pending"):
                if pod["metadata"]["annotations"]["workflows.argoproj.io/node-name"].endswith(f".{attempt}"):
                    return pod["metadata"]["name"]

        return wait_for(started)

    def log(self, attempt):
        return self.namespace.kubectl("logs", self.pod(attempt), "--container=main")

    def shut_down(self, strategy):
        """As `argo stop` and `argo terminate` do."""
        patch = json.dumps({"spec": {"shutdown": strategy}})
        self.namespace.kubectl("patch", "workflow", self.name, "--type=merge", "--patch", patch)


class LiveProject(Project):
    """Its config names the servers as pods see them."""

    def __init__(self, folder, model, namespace, store):
        super().__init__(folder, model, "http://mlflow:5000")
        self.namespace = namespace
        platform = {"image": namespace.image, "secret": "trimtab", "env": {"OMP_NUM_THREADS": "1"}}
        self.set(store=store, platform=platform)

    def submit(self, *words):
        return self("submit", "--upload", "--json", "--namespace", self.namespace.name, *words)

    def start(self, *words):
        return Workflow(self.namespace, self.submit(*words).json["workflow"])

    def firing(self, number):
        """Wait until the schedule has started that many workflows, and return the last of them."""
        label = f"-lworkflows.argoproj.io/cron-workflow={self.config['name']}"

        def names():
            return sorted(each["metadata"]["name"] for each in self.namespace.get("workflows", label).get("items", []))

        return Workflow(self.namespace, wait_for(lambda: names()[number - 1 :])[0])

    @property
    def mlflow(self):
        return connect(self.namespace.forwards["mlflow"].url)

    def run_of(self, workflow):
        uid = self.namespace.get("workflow", workflow.name)["metadata"]["uid"]
        [run] = [run for run in self.runs() if run.data.tags["trimtab.execution"] == uid]
        return run
