"""One service's life as Helm, kubectl, Argo CD's health check and Prometheus see it."""

import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import yaml

from sandbox.cluster.namespace import Namespace
from sandbox.process import SandboxError, wait_until
from tandem.render.monitor import Monitoring, pod_monitor
from tandem.validate.endpoint import check_endpoint
from tests.support import prometheus, specs
from tests.support.argocd import health
from tests.support.controller import CHART
from tests.support.rendering import accepted
from tests.support.traffic import stream

NAME = "demo"
# Panels with nothing to show for a sound service.
QUIET = ('type="Ready", status="False"', "tandem_router_retries_total", "_resumed_total")


def helm_wait(namespace, folder, service):
    (folder / "templates").mkdir(exist_ok=True)
    (folder / "Chart.yaml").write_text("{apiVersion: v2, name: model, version: 1.0.0}")
    (folder / "templates/service.yaml").write_text(yaml.safe_dump(service))
    namespace.helm("upgrade", "--install", "model", folder, "--wait", "--timeout=8m")


def test_waits_end_when_the_new_spec_serves_and_not_before(namespace, tmp_path):
    ns = namespace

    def argo():
        return health(ns.get("tdm", NAME))[0]

    with ThreadPoolExecutor() as threads:
        installing = threads.submit(helm_wait, ns, tmp_path, specs.simulated(prefill=None))
        assert (
            health(wait_until(lambda: ns.find("tdm", NAME), "the service", interval=0.05))[0] == "Progressing"
        )
        installing.result()
    assert argo() == "Healthy"
    assert stream(ns.service_url(NAME)) is None

    # The old spec's Ready is still there when each of the next two waits begins.
    (first,) = ns.pods(NAME, "decode")
    helm_wait(ns, tmp_path, specs.simulated(prefill=None, engine={"args": ["--seed=1"]}))
    (second,) = ns.pods(NAME, "decode")
    assert second != first and ns.container(second)["ready"]

    edited = specs.simulated(prefill=None, engine={"args": ["--seed=2"]})
    ns.apply(edited)
    assert argo() == "Progressing"
    ns("wait", f"tdm/{NAME}", "--for=condition=Ready", "--timeout=8m")
    (third,) = ns.pods(NAME, "decode")
    assert third != second and ns.container(third)["ready"]

    def generations():
        objects = [ns.get("tdm", NAME), *ns.items("deployments", "tandem.dev/role=router")]
        return [each["metadata"]["generation"] for each in objects], ns.pods(NAME, "decode")

    before = generations()
    assert "unchanged" in ns("apply", "-f", "-", stdin=json.dumps(edited))
    ns("apply", "--server-side", "-f", "-", stdin=json.dumps(edited))
    assert (generations(), argo()) == (before, "Healthy")


def test_a_spec_that_needs_a_person_fails_helms_wait(namespace, tmp_path):
    with pytest.raises(SandboxError, match="status: Failed"):
        helm_wait(namespace, tmp_path, specs.simulated(engine={"args": ["--port=1"]}))

    status, message = health(namespace.get("tdm", NAME))
    assert status == "Degraded" and "spec.engine.args[0]" in message


def test_the_dashboard_and_the_alerts_ask_for_what_is_exported(namespace, operator, tmp_path):
    namespace.apply(front := specs.endpoint(router={"replicas": 1}))
    url = namespace.deploy(service := specs.simulated())
    namespace("wait", "tdme/llm", "--for=condition=Ready", "--timeout=300s")
    flags = ("--set=image.repository=r", "--api-versions=monitoring.coreos.com/v1/PodMonitor")
    own = yaml.safe_load(namespace.helm("template", "tandem", CHART, *flags, "-s=templates/monitoring.yaml"))
    panels = json.loads(prometheus.DASHBOARD.read_text())["panels"]
    shown = [target["expr"] for panel in panels for target in panel.get("targets", ())]
    groups = yaml.safe_load(prometheus.ALERTS.read_text())["groups"]
    alerts = [rule["expr"] for group in groups for rule in group["rules"]]
    variables = {"namespace": namespace.namespace, "service": NAME, "__rate_interval": "1m"}

    with contextlib.closing(Namespace(operator.namespace.cluster, operator.namespace.namespace)) as system:
        jobs = [
            prometheus.job(system, own),
            prometheus.job(namespace, pod_monitor(accepted(service), Monitoring())),
            prometheus.job(namespace, pod_monitor(check_endpoint(front)[0].front, Monitoring())),
        ]
        with prometheus.running(tmp_path, jobs) as ask:

            def series(query):
                return ask("query", query=re.sub(r"\$(\w+)", lambda found: variables[found[1]], query))[
                    "result"
                ]

            def all_drawn():
                assert stream(url) is None
                assert stream(namespace.service_url("llm")) is None
                assert httpx.get(f"{url}/no-such-route", trust_env=False).status_code == 404
                assert [q for q in shown if not series(q) and not any(each in q for each in QUIET)] == []
                return True

            wait_until(all_drawn, "data in every panel", interval=2)

            named = {name for query in shown + alerts for name in re.findall(r"\btandem_\w+", query)}
            assert {re.sub("_(bucket|count)$", "", name) for name in named} - ask("metadata").keys() == set()
            ready = series('tandem_sidecar_engine_ready{namespace="$namespace", service="$service"}')
            assert sorted(each["metric"]["role"] for each in ready) == ["decode", "prefill"]
            assert series(
                'tandem_service_condition{namespace="$namespace", type="KVTransfer", status="True"}'
            )
            firing = [each["metric"] for query in alerts for each in series(query)]
            assert [each for each in firing if each.get("namespace") == namespace.namespace] == []
            assert series("sum(tandem_operator_leader) == 1 and count(tandem_operator_leader) == 2")
