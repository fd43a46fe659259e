"""Every manifest and compiled resource, against a real API server."""

import gzip
import json
import shutil
import subprocess

import pytest
import yaml

from tests.project import ROOT, trimtab
from tests.servers import Server, free_port, needed, wait_until
from trimtab.backends.argo.pods import RETRY_WHEN
from trimtab.backends.cluster import PodPlan
from trimtab.backends.nodes import node_job
from trimtab.config.reading import read_config
from trimtab.errors import InputError
from trimtab.operations.cluster_checks import ARGO_RIGHTS, KFP_RIGHTS, NODE_RIGHTS, WORKFLOW_RIGHTS, cluster_checks
from trimtab.runtime.workflow import Workflow, cluster_of

pytestmark = pytest.mark.slow


class Cluster:
    def __init__(self, folder, port):
        self.command = [needed("kubectl"), "--kubeconfig=/dev/null", f"--server=https://127.0.0.1:{port}"]
        self.command += ["--token=test-token", f"--certificate-authority={folder}/kube/apiserver.crt"]
        self.command += [f"--cache-dir={folder}/cache", "--namespace=team"]
        server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": f"{folder}/kube/apiserver.crt"}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": "test-token"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "team"}}],
        }
        self.kubeconfig = folder / "kubeconfig"
        self.kubeconfig.write_text(json.dumps(config | {"current-context": "test"}))

    def get(self, *words):
        return json.loads(self.must("get", *words, "--output=json"))

    def __call__(self, *words, given=None):
        return subprocess.run([*self.command, *map(str, words)], input=given, capture_output=True, text=True)

    def must(self, *words, given=None):
        result = self(*words, given=given)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def objections(self, *documents):
        strictly = ("create", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "-f", "-")
        result = self(*strictly, given=yaml.safe_dump_all(documents))
        return result.stderr if result.returncode else None


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder, port, etcd_port = tmp_path_factory.mktemp("kubernetes"), free_port(), free_port()
    store, key, kubectl = f"http://127.0.0.1:{etcd_port}", folder / "key", Cluster(folder, port)
    subprocess.run([needed("openssl"), "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    (folder / "tokens").write_text("test-token,admin,1,system:masters\n")
    etcd = [needed("etcd"), f"--data-dir={folder}/etcd", f"--listen-peer-urls=http://127.0.0.1:{free_port()}"]
    etcd += [f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
    options = {
        "etcd-servers": store,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": port,
        "endpoint-reconciler-type": "none",
        "cert-dir": folder / "kube",
        "token-auth-file": folder / "tokens",
        "authorization-mode": "RBAC",
        "service-account-issuer": f"https://127.0.0.1:{port}",
        "service-account-key-file": key,
        "service-account-signing-key-file": key,
        "service-cluster-ip-range": "10.96.0.0/24",
        "disable-admission-plugins": "ServiceAccount",
    }
    api = [needed("kube-apiserver"), *(f"--{name}={value}" for name, value in options.items())]
    with (
        Server(folder, etcd_port, etcd, "/health"),
        Server(folder, port, api, lambda: kubectl("get", "--raw", "/readyz").returncode == 0),
    ):
        kubectl.must("create", "namespace", "team")
        levels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        kubectl.must("label", "namespace", "team", *levels)
        yield kubectl


def pods(spec):
    """Each container of a WorkflowTemplate as a pod, without the two that Argo adds."""
    for template in (each for each in spec["templates"] if "container" in each):
        pod = {key: spec[key] for key in ("securityContext", "serviceAccountName", "imagePullSecrets")}
        pod |= {key: template[key] for key in ("volumes", "tolerations", "nodeSelector")}
        pod |= json.loads(template.get("podSpecPatch", "{}"))
        pod |= {"containers": [template["container"] | {"name": "main"}]}
        yield {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": template["name"]}, "spec": pod}


def test_the_manifests_are_accepted_and_the_role_is_small(cluster):
    for folder in ("base", "nodes", "dev"):
        assert not cluster.objections(*yaml.safe_load_all(cluster.must("kustomize", ROOT / "infra" / folder)))
    assert not cluster.objections(yaml.safe_load((ROOT / "infra/base/secret.template.yaml").read_text()))

    cluster.must("apply", "-k", ROOT / "infra/base")
    needs = [*ARGO_RIGHTS, *KFP_RIGHTS, *WORKFLOW_RIGHTS]
    others = [("get", "", "secrets", "trimtab"), ("list", "", "secrets", ""), ("create", "", "pods", "")]
    others += NODE_RIGHTS
    allowed = []
    for verb, group, resource, name in needs + others:
        attributes = {"namespace": "team", "verb": verb, "resource": resource, "group": group, "name": name}
        spec = {"user": "system:serviceaccount:team:trimtab", "resourceAttributes": attributes}
        review = json.dumps({"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "spec": spec})
        allowed.append(json.loads(cluster.must("create", "-f", "-", "-o", "json", given=review))["status"]["allowed"])
    assert allowed == [True] * len(needs) + [False] * len(others)


def test_the_pods_are_restricted(cluster, nightly):
    made = list(pods(nightly("argo")[0]["spec"]))
    assert len(made) > 8 and not cluster.objections(*made)
    made[0]["spec"]["securityContext"]["runAsUser"] = 0
    assert "PodSecurity" in cluster.objections(made[0])


@pytest.fixture
def engines(shared, cluster, monkeypatch):
    """The cluster with the engines' resource definitions, but no controller. KUBECONFIG names it."""
    monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig))
    if cluster.get("crd")["items"]:
        return
    for path in (shared / "schemas").glob("*.gz"):
        cluster.must("apply", "--server-side", "-f", "-", given=gzip.decompress(path.read_bytes()).decode())
    wait_until(lambda: cluster("wait", "--for=condition=Established", "crd", "--all").returncode == 0)


def test_the_compiled_resources_are_accepted(engines, cluster, nightly):
    template, cron = nightly("argo")
    pipeline, platform = nightly("kfp")
    version = {"apiVersion": "pipelines.kubeflow.org/v2beta1", "kind": "PipelineVersion", "metadata": {"name": "one"}}
    version["spec"] = {"pipelineName": "reviews", "pipelineSpec": pipeline, "platformSpec": platform}
    assert not cluster.objections(template, cron, version)
    cron["spec"]["schedule"] = cron["spec"]["schedules"][0]
    assert "unknown field" in cluster.objections(cron)


def submit(*words):
    return trimtab("submit", ROOT / "pipelines/nightly.yaml", "--json", *words)


def test_submit_sets_changes_and_removes_the_schedule(engines, cluster):
    name = submit().json["cron_workflow"]
    earlier = {"spec": {"suspend": True, "workflowSpec": {"workflowTemplateRef": {"name": name}}}}
    cluster.must("patch", "cronworkflow", name, "--type=merge", "--patch", json.dumps(earlier))
    assert submit("--set", "platform.schedule=30 4 * * 1").status == 0
    spec = cluster.get("cronworkflow", name)["spec"]
    assert spec["schedules"] == ["30 4 * * 1"] and spec["suspend"] and not cluster.get("workflows")["items"]
    assert spec["workflowSpec"] == cluster.get("workflowtemplate", name)["spec"]

    started = submit("--set", "platform.schedule=null", "--override", "policy.steps=3").json["workflow"]
    arguments = {
        each["name"]: each["value"] for each in cluster.get("workflow", started)["spec"]["arguments"]["parameters"]
    }
    assert json.loads(arguments["overrides"]) == {"policy.steps": 3}
    assert "templates" in cluster.get("workflow", started)["spec"], "Argo may not have seen its template yet"
    # No garbage collector runs here, so it stays, marked to leave its workflows behind.
    assert cluster.get("cronworkflow", name)["metadata"]["finalizers"] == ["orphan"]
    submit("--namespace", "absent").refused("404", "namespace absent")


def test_a_workflow_is_over_once_its_own_cluster_says_so(engines, cluster, monkeypatch):
    here = cluster_of(cluster.kubeconfig.with_name("kube") / "apiserver.crt")
    for change in ({"status": {"phase": "Failed"}}, {"spec": {"shutdown": "Terminate"}}):
        workflow = Workflow(here, "team", submit("--once").json["workflow"])
        assert not workflow.is_over()
        cluster.must("patch", "workflow", workflow.name, "--type=merge", "--patch", json.dumps(change))
        assert workflow.is_over()
        cluster.must("delete", "workflow", workflow.name)
    assert workflow.is_over() and not workflow._replace(cluster="another").is_over()
    monkeypatch.setenv("KUBECONFIG", "absent")
    assert not workflow.is_over()


def test_doctor_names_what_the_cluster_lacks(engines, cluster):
    def check(name, *sets):
        return cluster_checks(read_config(ROOT / "pipelines/nightly.yaml", sets), None, None, None)[name]()

    cluster.must("apply", "-k", ROOT / "infra/base")
    cluster.must("create", "serviceaccount", "bare")
    cluster.must("create", "secret", "generic", "half", "--from-literal=AWS_ACCESS_KEY_ID=key")
    assert "accepts" in check("engine") and "has the rights" in check("account")
    for name, change, words in [
        ("account", "platform.service_account=absent", "no service account absent"),
        ("account", "platform.service_account=bare", "may not create workflowtaskresults"),
        ("secret", "platform.secret=absent", "no Secret absent"),
        ("secret", "platform.secret=half", "no value for AWS_ENDPOINT_URL, AWS_SECRET_ACCESS_KEY"),
    ]:
        with pytest.raises(InputError, match=words):
            check(name, change)

    where = ("--namespace=default", "--labels=app=workflow-controller")
    cluster.must("run", "controller", "--image=argoproj/workflow-controller:v3.6.9", *where)
    with pytest.raises(InputError, match=r"v3\.6\.9, and trimtab needs 3\.7"):
        check("engine")
    cluster.must("delete", "pod", "controller", "--namespace=default")


def test_doctor_names_what_kfps_installation_lacks_and_the_overlay_sets_it(engines, cluster, tmp_path):
    def check(namespace="team", *sets):
        config = read_config(ROOT / "pipelines/nightly.yaml", sets)
        return cluster_checks(config, "http://127.0.0.1:9", namespace, None)["installation"]()

    assert "Not checked" in check()
    bundled = yaml.safe_dump({"spec": {"templateDefaults": {"retryStrategy": {"retryPolicy": "OnError"}}}})
    stock = {"pipeline-install-config": {}, "workflow-controller-configmap": {"workflowDefaults": bundled}}
    maps = [{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": n}, "data": d} for n, d in stock.items()]
    (tmp_path / "stock.yaml").write_text(yaml.safe_dump_all(maps))
    cluster.must("apply", "-f", tmp_path / "stock.yaml")
    with pytest.raises(InputError, match=r"RunAsNonRoot.*Always.*infra/kubeflow"):
        check()
    assert "has the" in check("default", "platform.retries=0")

    shutil.copytree(ROOT / "infra/kubeflow", tmp_path / "overlay")
    (tmp_path / "kustomization.yaml").write_text("{resources: [stock.yaml], components: [overlay]}")
    cluster.must("apply", "-k", tmp_path)
    assert "has the" in check()
    defaults = yaml.safe_load(cluster.get("configmap", "workflow-controller-configmap")["data"]["workflowDefaults"])
    assert defaults["spec"]["templateDefaults"]["retryStrategy"]["expression"] == RETRY_WHEN


def test_doctor_checks_the_rights_and_the_job_of_several_nodes(engines, cluster):
    def checks(*sets):
        return cluster_checks(read_config(ROOT / "pipelines/nightly.yaml", sets), None, None, None)

    assert "nodes" not in checks()
    with pytest.raises(InputError, match=r"may not create jobs.*infra/nodes"):
        checks("platform.nodes=2")["nodes"]()
    cluster.must("apply", "-k", ROOT / "infra/nodes")
    wait_until(
        lambda: cluster("auth", "can-i", "get", "jobs", "--as=system:serviceaccount:team:trimtab").returncode == 0
    )
    assert "their Job is accepted" in checks("platform.nodes=2")["nodes"]()
    cluster.must("delete", "-k", ROOT / "infra/nodes")

    platform = read_config(ROOT / "pipelines/nightly.yaml", ["platform.nodes=2"]).platform
    job = node_job(PodPlan.of(platform, "tune-policy"), platform) | {"metadata": {"name": "nodes"}}
    assert not cluster.objections(job), "its pods are restricted"


def test_submit_without_a_cluster_says_so(monkeypatch, tmp_path):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    submit().refused("KUBECONFIG")
