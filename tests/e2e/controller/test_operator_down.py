"""What goes on without the operator, and what it says when it is back."""

from signal import SIGSTOP

import pytest

from sandbox.process import wait_until
from tests.support import specs
from tests.support.status import event_reasons, wait_event
from tests.support.traffic import wait_answer

KINDS = ("configmaps", "networkpolicies", "services", "controllerrevisions", "deployments", "pods")


@pytest.mark.alone
def test_services_heal_and_go_without_the_operator_which_then_writes_only_the_news(namespace, operator):
    ns = namespace
    health = {"stallTimeout": "4s", "restartAfter": "6s"}
    ns.apply(
        specs.simulated("quiet"),
        specs.simulated("frozen", prefill=None, health=health),
        specs.simulated("doomed", prefill=None, decode={"replicas": 0}),
    )
    for name in ("quiet", "frozen", "doomed"):
        ns.wait_condition(name, "Ready")
    wait_event(ns, "quiet", "Ready")
    (pod,) = ns.pods("frozen", "decode")

    def children(name, kinds=KINDS):
        return [each for kind in kinds for each in ns.items(kind, f"tandem.dev/service={name}")]

    def quiet():
        objects = [ns.get("tdm", "quiet"), *children("quiet", KINDS[:-1])]
        return [each["metadata"]["resourceVersion"] for each in objects], event_reasons(ns, "quiet")

    assert children("doomed")
    before = quiet()
    with operator.stopped():
        ns("delete", "tdm", "doomed")
        ns.signal(pod, SIGSTOP)
        wait_until(lambda: ns.container(pod)["restartCount"] and ns.container(pod)["ready"], "the restart")
        wait_answer(ns.service_url("frozen"))
        wait_until(lambda: not children("doomed"), "all of the deleted service to go")

    message = wait_event(ns, "frozen", "EngineRestarted")["message"]
    assert pod in message
    assert "no progress for 6s" in message
    assert message in ns.get("tdm", "frozen")["status"]["warnings"]
    assert [ns.container(pod, name)["restartCount"] for name in ("engine", "sidecar")] == [1, 0]
    wait_answer(ns.service_url("quiet"))
    assert quiet() == before
