"""The image that the Dockerfile builds, installed from the plain manifest on a cluster of its own."""

import contextlib

import httpx
import pytest

from sandbox import images, manifest
from sandbox.cluster import choice, local
from sandbox.cluster.namespace import Namespace
from sandbox.cluster.operator import NAMESPACE
from sandbox.images import dockerfile
from sandbox.process import CHECKOUT, UnavailableError, wait_until
from tests.support import specs
from tests.support.run import or_skip


@pytest.fixture
def loaded(tmp_path, monkeypatch):
    with or_skip():
        if reason := local.obstacle():
            raise UnavailableError(f"the build needs what the local cluster does: {reason}")
    monkeypatch.setenv("CLUSTER", "local")
    dockerfile.build(tmp_path / "tandem.tar")
    with choice.temporary("image") as cluster, contextlib.closing(Namespace(cluster, "default")) as namespace:
        cluster.on_node("ctr", "-n", "k8s.io", "images", "import", tmp_path / "tandem.tar")
        cluster.load("llamacpp")
        yield namespace


@pytest.mark.timeout(1800)
def test_the_image_runs_operator_router_and_sidecar_and_an_uninstall_leaves_them_serving(loaded):
    registry = images.TANDEM_REPOSITORY.partition("/")[0]
    text = (CHECKOUT / "deploy/tandem.yaml").read_text().replace(manifest.PLACEHOLDER, registry)
    system = Namespace(loaded.cluster, NAMESPACE)

    system("apply", "-f", "-", stdin=text)
    system("rollout", "status", "deployment", "--timeout=300s")
    url = loaded.deploy(specs.llamacpp())

    pods = [*system.items("pods"), *loaded.items("pods")]
    containers = [
        each for pod in pods for key in ("initContainers", "containers") for each in pod["spec"].get(key, ())
    ]
    ours = sorted(each["name"] for each in containers if each["image"] == dockerfile.REFERENCE)
    assert ours == ["operator", "operator", "router", "sidecar"]
    where = "from tandem.proxy.relay import server; print(server.__file__)"
    (router,) = loaded.pods("demo", "router")
    assert loaded("exec", router, "--", "python", "-c", where).strip().endswith(".so")

    system("delete", "-f", "-", "--selector=app.kubernetes.io/component=operator", stdin=text)
    wait_until(lambda: not system.items("pods"), "the operator to go")

    body = {"model": specs.MODEL, "prompt": "A tandem is", "max_tokens": 4}
    answer = httpx.post(f"{url}/v1/completions", json=body, timeout=120, trust_env=False)
    assert answer.json()["choices"][0]["text"]
    assert "deletionTimestamp" not in loaded.get("tdm", "demo")["metadata"]
