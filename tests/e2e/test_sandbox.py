"""The harness itself: other tests would pass for the wrong reason if these did not hold."""

from collections.abc import Iterator
from signal import SIGCONT, SIGKILL, SIGSTOP

import httpx
import pytest

from sandbox import images
from sandbox.cluster.base import Cluster
from sandbox.cluster.namespace import Namespace
from sandbox.process import SandboxError, wait_until
from tests.support.cluster import fresh_namespace


@pytest.fixture
def web(cluster: Cluster) -> Iterator[Namespace]:
    """A pod `web` whose PID 1 has a web server as its child, and a Service for it."""
    server = "import subprocess, sys; subprocess.run([sys.executable, '-m', 'http.' + 'server', '8000'])"
    container = {
        "name": "engine",
        "image": images.SIMULATOR,
        "command": ["python", "-c", server],
        "readinessProbe": {"tcpSocket": {"port": 8000}, "periodSeconds": 1},
    }
    metadata = {"name": "web", "labels": {"app": "web"}}
    service = {"selector": {"app": "web"}, "ports": [{"port": 80, "targetPort": 8000}]}
    with fresh_namespace(cluster, "web") as namespace:
        namespace.apply(
            {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": [container]}},
            {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service},
        )
        wait_until(lambda: namespace.container("web")["ready"], "the web server")
        yield namespace


def answers(url: str) -> bool:
    try:
        return httpx.get(url, timeout=3).is_success
    except httpx.TransportError:
        return False


def test_pod_is_reached_and_its_processes_are_signalled(web: Namespace) -> None:
    urls = [web.service_url("web"), web.pod_url("web"), web.engine_url("web", 8000)]
    wait_until(lambda: all(map(answers, urls)), "an answer by every way in")

    web.signal("web", SIGSTOP, process="http.server")
    assert not answers(urls[1])
    web.signal("web", SIGCONT, process="http.server")
    wait_until(lambda: answers(urls[1]), "the server to go on")

    with pytest.raises(SandboxError, match="no running process"):
        web.signal("web", SIGSTOP, process="absent")

    web.signal("web", SIGKILL)
    wait_until(lambda: web.container("web")["restartCount"] == 1, "PID 1 to be killed")
