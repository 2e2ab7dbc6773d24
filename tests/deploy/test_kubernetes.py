"""A real control plane and the real Dask operator. No kubelet runs the Pods, so their commands run here."""

import base64
import importlib.resources
import json
import re
import sys
import tempfile
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import pytest
from paths import ROOT
from product import product_on
from services import HEAD, MARKS, output_of, services, until

pytestmark = MARKS

CHART = ROOT / "deploy" / "helm" / "daskmap"
NODES = ("node-a", "node-b")


@dataclass
class Kubernetes:
    home: Path

    @property
    def env(self):
        return {"KUBECONFIG": str(self.home / "config"), "HOME": str(self.home)}

    def run(self, *command, **options):
        return output_of(*command, env=self.env, **options)

    def get(self, namespace, *what):
        return json.loads(self.run("kubectl", "-n", namespace, "get", *what, "-o", "json"))

    def install(self, namespace, *settings, pods):
        """The Pods of a release, once all have their nodes."""
        values = [f"--set={each}" for each in settings]
        self.run("helm", "install", "tensors", CHART, "-n", namespace, "--create-namespace", *values)

        def placed():
            found = [pod for pod in self.get(namespace, "pods")["items"] if pod["spec"].get("nodeName")]
            return len(found) == pods and sorted(found, key=lambda pod: pod["spec"]["containers"][0]["name"])

        return until(placed)


def certificate(directory):
    key, cert = directory / "tls.key", directory / "tls.crt"
    options = f"-x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:{HEAD}"
    output_of("openssl", "req", *options.split(), "-keyout", key, "-out", cert)
    return key, cert


@pytest.fixture(scope="module")
def kubernetes():
    cluster = Kubernetes(home := Path(tempfile.mkdtemp(dir="/run")))
    key, cert = certificate(home)
    (home / "tokens").write_text("secret,admin,1,system:masters\n")
    for setting in (
        f"set-cluster test --server=https://{HEAD}:6443 --certificate-authority={cert} --embed-certs",
        "set-credentials admin --token=secret",
        "set-context test --cluster=test --user=admin",
        "use-context test",
    ):
        cluster.run("kubectl", "config", *setting.split())
    server = (
        f"--etcd-servers=http://127.0.0.1:2379 --advertise-address={HEAD} --token-auth-file={home}/tokens "
        f"--tls-cert-file={cert} --tls-private-key-file={key} --service-cluster-ip-range=10.98.0.0/24 "
        f"--service-account-key-file={key} --service-account-signing-key-file={key} --service-account-issuer=test "
        "--disable-admission-plugins=TaintNodesByCondition"
    )
    client = f"--kubeconfig={home}/config", "--leader-elect=false", "--secure-port=0"
    charts = importlib.resources.files("dask_kubernetes") / "operator/deployment/helm"
    definitions = charts / "dask-kubernetes-operator/crds"
    with services() as start:
        start("etcd", "--data-dir", home / "etcd")
        start("kube-apiserver", *server.split())
        until(lambda: cluster.run("kubectl", "get", "--raw", "/readyz", check=False) == "ok")
        cluster.run("kubectl", "create", "-f", definitions)
        cluster.run("kubectl", "wait", "--for=condition=established", "crd", "--all")
        start("kube-controller-manager", *client, "--controllers=deployment,replicaset,serviceaccount")
        start("kube-scheduler", *client)
        operator = "run -m dask_kubernetes.operator.controller --all-namespaces --standalone"
        start(sys.executable, "-m", "kopf", *operator.split(), env=cluster.env)
        for name in NODES:
            room = {"cpu": "64", "memory": "256Gi", "pods": "20", "nvidia.com/gpu": "2", "rdma/ib": "8"}
            node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}}
            cluster.run("kubectl", "create", "-f", "-", input=json.dumps(node | {"status": {"capacity": room}}))
        yield cluster


def variables(cluster, pod, address):
    """As a kubelet would set them."""
    fields = {"spec.nodeName": pod["spec"]["nodeName"], "status.podIP": address}

    def value(entry):
        if source := entry.get("valueFrom", {}).get("secretKeyRef"):
            secret = cluster.get(pod["metadata"]["namespace"], "secret", source["name"])
            return base64.b64decode(secret["data"][source["key"]]).decode()
        return entry["value"] if "value" in entry else fields[entry["valueFrom"]["fieldRef"]["fieldPath"]]

    (container,) = pod["spec"]["containers"]
    gpus = int(container["resources"].get("limits", {}).get("nvidia.com/gpu", 0))
    given = {"KUBERNETES_SERVICE_HOST": "10.98.0.1", "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus)))}
    return given | {
        entry["name"]: value(entry).replace("/etc/dask-tls", str(cluster.home)) for entry in container["env"]
    }


def start_pods(start, cluster, pods):
    """Gives the variables of the first."""
    with open("/etc/hosts", "a") as hosts:
        hosts.write(f"{HEAD} tensors-scheduler.{pods[0]['metadata']['namespace']}.svc\n")
    for pod in pods:
        env, (container,) = variables(cluster, pod, HEAD), pod["spec"]["containers"]
        words = container["command"] + container.get("args", [])
        command = [re.sub(r"\$\((\w+)\)", lambda name, env=env: env[name[1]], word) for word in words]
        # The image's user is not root.
        start(*command, *["--allow-root"] * (container["name"] == "jupyter"), env=env | cluster.env, cwd=cluster.home)
    return variables(cluster, pods[0], HEAD)


def status_of(url):
    try:
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10).status
    except urllib.error.HTTPError as error:
        return error.code
    except OSError:
        return None


def test_the_chart_passes_lint_and_refuses_what_cannot_be_meant():
    for settings in ("worker.gpus=1", "worker.gpus=0,jupyter.enabled=true,protocol=tls,tlsSecret=keys"):
        assert "0 chart(s) failed" in output_of("helm", "lint", "--strict", CHART, "--set", settings)
    refused = {"protocol=tls": "needs tlsSecret", "tlsSecret=keys": "no effect", "worker.gpu=4": "'gpu' not allowed"}
    for settings, reason in refused.items():
        assert reason in output_of("helm", "template", CHART, "--set", settings, check=False)


def test_gpu_pods_with_tls_and_jupyter_form_a_closed_cluster_that_multiplies(kubernetes):
    (kubernetes.home / "ca.crt").write_text((kubernetes.home / "tls.crt").read_text())
    settings = "worker.gpus=2", "worker.rdmaResource=rdma/ib", "jupyter.enabled=true", "protocol=tls", "tlsSecret=keys"
    pods = kubernetes.install("gpus", *settings, pods=4)
    containers = [pod["spec"]["containers"][0] for pod in pods]
    assert [each["name"] for each in containers] == ["jupyter", "scheduler", "worker", "worker"]
    assert [each["resources"]["limits"]["nvidia.com/gpu"] for each in containers[2:]] == ["2", "2"]
    assert sorted(variables(kubernetes, pod, HEAD)["DASKMAP_NODE"] for pod in pods[2:]) == list(NODES)

    assert [each["spec"]["type"] for each in kubernetes.get("gpus", "services")["items"]] == ["ClusterIP"] * 2
    policy = kubernetes.get("gpus", "networkpolicy", "tensors")["spec"]
    ours = policy["podSelector"]["matchLabels"]
    assert all(ours.items() <= pod["metadata"]["labels"].items() for pod in pods)
    assert policy["ingress"][0] == {"from": [{"podSelector": {"matchLabels": ours}}]}

    with services() as start:
        env = start_pods(start, kubernetes, pods)
        assert "Machine(nodes=2, devices_per_node=2" in product_on(4, env)
        cert, key = kubernetes.home / "tls.crt", kubernetes.home / "tls.key"
        tls = "--tls-ca-file", cert, "--tls-cert", cert, "--tls-key", key
        assert "node node-b" in output_of("daskmap", "doctor", env["DASK_SCHEDULER_ADDRESS"], *tls, check=False)
        assert status_of(f"http://{HEAD}:8787{containers[1]['readinessProbe']['httpGet']['path']}") == 200
        assert until(lambda: status_of(f"http://{HEAD}:8888/api/contents")) == 403
        assert status_of(f"http://{HEAD}:8888/api/contents?token={env['JUPYTER_TOKEN']}") == 200

    kubernetes.run("helm", "upgrade", "tensors", CHART, "-n", "gpus", "--reuse-values")
    assert variables(kubernetes, pods[0], HEAD)["JUPYTER_TOKEN"] == env["JUPYTER_TOKEN"]


def test_cpu_pods_multiply_over_ucx(kubernetes):
    pods = kubernetes.install("cpus", "worker.gpus=0", "worker.cpus=40", "worker.memory=4Gi", pods=3)
    with services() as start:
        env = start_pods(start, kubernetes, pods)
        assert "Machine(nodes=2, devices_per_node=1" in product_on(2, env)
        assert "tiles between nodes: ucx (tcp/net0)" in output_of("daskmap", "doctor", env=env)
