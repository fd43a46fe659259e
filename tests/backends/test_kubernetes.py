"""Every manifest and compiled resource, against a real API server."""

import gzip
import json
import subprocess

import pytest
import yaml

from tests.project import ROOT
from tests.servers import Server, free_port, needed, wait_until

pytestmark = pytest.mark.slow


class Cluster:
    def __init__(self, folder, port):
        self.command = [needed("kubectl"), "--kubeconfig=/dev/null", f"--server=https://127.0.0.1:{port}"]
        self.command += ["--token=test-token", f"--certificate-authority={folder}/kube/apiserver.crt"]
        self.command += [f"--cache-dir={folder}/cache", "--namespace=team"]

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
        pod |= {key: template[key] for key in ("volumes", "tolerations", "nodeSelector", "activeDeadlineSeconds")}
        pod |= {"containers": [template["container"] | {"name": "main"}]}
        yield {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": template["name"]}, "spec": pod}


def test_the_manifests_are_accepted_and_the_role_is_small(cluster):
    for folder in ("base", "dev"):
        assert not cluster.objections(*yaml.safe_load_all(cluster.must("kustomize", ROOT / "infra" / folder)))
    assert not cluster.objections(yaml.safe_load((ROOT / "infra/base/secret.template.yaml").read_text()))

    cluster.must("apply", "-k", ROOT / "infra/base")
    asked = [("create", "workflowtaskresults", "argoproj.io"), ("get", "secrets", ""), ("create", "pods", "")]
    allowed = []
    for verb, resource, group in asked:
        attributes = {"namespace": "team", "verb": verb, "resource": resource, "group": group}
        spec = {"user": "system:serviceaccount:team:trimtab", "resourceAttributes": attributes}
        review = json.dumps({"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "spec": spec})
        allowed.append(json.loads(cluster.must("create", "-f", "-", "-o", "json", given=review))["status"]["allowed"])
    assert allowed == [True, False, False]


def test_the_pods_are_restricted(cluster, nightly):
    made = list(pods(nightly("argo")[0]["spec"]))
    assert len(made) == 8 and not cluster.objections(*made)
    made[0]["spec"]["securityContext"]["runAsUser"] = 0
    assert "PodSecurity" in cluster.objections(made[0])


def test_the_compiled_resources_are_accepted(shared, cluster, nightly):
    for path in (shared / "schemas").glob("*.gz"):
        cluster.must("apply", "--server-side", "-f", "-", given=gzip.decompress(path.read_bytes()).decode())
    wait_until(lambda: cluster("wait", "--for=condition=Established", "crd", "--all").returncode == 0)
    template, cron = nightly("argo")
    pipeline, platform = nightly("kfp")
    version = {"apiVersion": "pipelines.kubeflow.org/v2beta1", "kind": "PipelineVersion", "metadata": {"name": "one"}}
    version["spec"] = {"pipelineName": "reviews", "pipelineSpec": pipeline, "platformSpec": platform}
    assert not cluster.objections(template, cron, version)
    cron["spec"]["schedule"] = cron["spec"]["schedules"][0]
    assert "unknown field" in cluster.objections(cron)
