"""A real Prometheus on loopback, which scrapes the pods that PodMonitors select.

Prometheus Operator does not run here. `job` does its part, for the fields that Tandem writes.
"""

import contextlib
import re
import subprocess

import httpx
import yaml

from sandbox.cluster.lifetime import free_port
from sandbox.install import programs
from tests.support.controller import CHART

ALERTS = CHART / "files/alerts.yaml"
DASHBOARD = CHART / "files/dashboard.json"
_RULE_KEYS = {"action": "action", "sourceLabels": "source_labels", "targetLabel": "target_label"}


def job(namespace, monitor):
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    selector = ",".join(map("=".join, monitor["spec"]["selector"]["matchLabels"].items()))
    targets = []
    for pod in namespace.items("pods", selector):
        containers = pod["spec"]["containers"] + pod["spec"].get("initContainers", [])
        ports = {port.get("name"): port["containerPort"] for c in containers for port in c.get("ports", ())}
        name = pod["metadata"]["name"]
        labels = {"namespace": namespace.namespace, "pod": name}
        for key, value in pod["metadata"]["labels"].items():
            labels["__meta_kubernetes_pod_label_" + re.sub(r"\W", "_", key)] = value
        url = namespace.pod_url(name, ports[endpoint["port"]])
        targets.append({"targets": [url.removeprefix("http://")], "labels": labels})
    rules = endpoint.get("relabelings", ())
    return {
        "job_name": f"{namespace.namespace}/{monitor['metadata']['name']}",
        "honor_labels": endpoint.get("honorLabels", False),
        "static_configs": targets,
        "relabel_configs": [{_RULE_KEYS[key]: value for key, value in rule.items()} for rule in rules],
    }


@contextlib.contextmanager
def running(folder, jobs):
    """Yields a function that calls its API."""
    config = {"global": {"scrape_interval": "2s"}, "scrape_configs": jobs}
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"
    argv = [programs.prometheus(), f"--web.listen-address={address}", "--log.level=warn"]
    client = httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False, timeout=60)

    def ask(path, **params):
        try:
            response = client.get(path, params=params)
        except httpx.TransportError as error:
            raise AssertionError(f"Prometheus does not answer: {error}") from error
        assert response.is_success, (params, response.text)
        return response.json()["data"]

    with client, subprocess.Popen(argv, cwd=folder) as process:
        try:
            yield ask
        finally:
            process.kill()
