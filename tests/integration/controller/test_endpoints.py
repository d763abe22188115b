"""InferenceEndpoints on a real API server, under the chart's own rights."""

import json

import pytest

from sandbox.process import wait_until
from tandem.state import read_settings
from tests.support.commands import tandem
from tests.support.controller import operator_process
from tests.support.rendering import manifest
from tests.support.specs import endpoint


@pytest.fixture
def front(op, name):
    yield f"e{name}"
    op.kubectl("delete", "tdme", "--all", "--wait=false")


def status(op, name):
    found = op.kubectl.get("tdme", name)
    assert found["status"]["observedGeneration"] == found["metadata"]["generation"]
    return found["status"]


def condition(op, name, kind):
    return next((each for each in status(op, name)["conditions"] if each["type"] == kind), {})


def served(op, name):
    settings = op.kubectl.get("configmap", f"{name}-settings")["data"]["settings.json"]
    return sorted(model for each in read_settings(settings.encode()).services for model in each.models)


def apply_service(op, name, tier, **model):
    metadata = {"name": name, "labels": {"tier": tier}}
    op.kubectl.apply(manifest(metadata, model={"uri": "pvc://claim/model"} | model, decode={"replicas": 0}))


def test_services_come_and_go_and_no_pod_is_replaced(op, name, front):
    op.kubectl.apply(endpoint(front, selector={"matchLabels": {"tier": name}}))
    wait_until(lambda: "no InferenceService matches" in status(op, front)["warnings"][0], "an empty table")
    deployment = op.kubectl.get("deployment", f"{front}-router")["metadata"]

    apply_service(op, "first", name, aliases=["chat"])
    wait_until(lambda: served(op, front) == ["chat", "first"], "the first service")
    apply_service(op, "second", name, aliases=["chat"])
    apply_service(op, "other", "another")
    conflict = {
        "model": "chat",
        "keptBy": f"{op.kubectl.namespace}/first",
        "refused": f"{op.kubectl.namespace}/second",
    }
    wait_until(lambda: status(op, front).get("conflicts") == [conflict], "the conflict")
    shown = json.loads(tandem(op.kubectl, "status", front, "-o", "json").stdout)
    assert [each["name"] for each in shown["models"]] == served(op, front) == ["chat", "first", "second"]
    assert "had that name first" in tandem(op.kubectl, "status", front).stdout

    op.kubectl.patch(
        "tdm", "second", {"spec": {"model": {"name": "renamed"}, "engine": {"args": ["--port=1"]}}}
    )
    op.kubectl.delete("tdm", "first")
    wait_until(
        lambda: served(op, front) == ["chat", "second"],
        "the name to pass on, and the refused edit to do nothing",
    )
    assert (
        op.kubectl.get("deployment", f"{front}-router")["metadata"]["generation"] == deployment["generation"]
    )


def test_a_restarted_operator_writes_nothing_and_an_edited_child_is_put_back(op, name, front):
    apply_service(op, name, name)
    op.kubectl.apply(endpoint(front, selector={"matchLabels": {"tier": name}}))
    wait_until(lambda: status(op, front)["services"] == 1, "the service")
    before = op.kubectl.get("configmap", f"{front}-settings")["metadata"]["resourceVersion"]

    with op.stopped():
        op.kubectl.delete("service", front)

    wait_until(lambda: op.kubectl.items("services", f"tandem.dev/endpoint={front}"), "its Service")
    assert op.kubectl.get("configmap", f"{front}-settings")["metadata"]["resourceVersion"] == before


def test_a_name_that_is_taken_or_a_bad_edit_stalls_it_and_harms_nothing(op, name, front):
    apply_service(op, name, name)
    op.kubectl.wait_condition(name, "Reconciling")
    before = op.fingerprint(name)
    op.kubectl.apply(endpoint(name))
    wait_until(lambda: condition(op, name, "Stalled").get("reason") == "NameConflict", "the conflict")
    assert op.fingerprint(name) == before

    op.kubectl.apply(endpoint(front, namespaces=["elsewhere"]))
    wait_until(lambda: "does not watch elsewhere" in status(op, front)["warnings"][0], "the warning")
    op.kubectl.patch("tdme", front, {"spec": {"router": {"maxRequestSize": 1}}})
    wait_until(
        lambda: "spec.router.maxRequestSize" in condition(op, front, "Stalled").get("message", ""),
        "the fault",
    )
    assert op.kubectl.items("deployments", f"tandem.dev/endpoint={front}")


def test_an_operator_with_no_right_to_endpoints_serves_services(api_server, tmp_path, name):
    """As under the rights of an earlier release."""
    with operator_process(api_server, tmp_path) as op:
        with op.stopped():
            role = op.kubectl.get("clusterrole", op.account)
            for rule in role["rules"]:
                rule["resources"] = [each for each in rule["resources"] if "endpoints" not in each]
            op.kubectl("replace", "-f", "-", stdin=json.dumps(role))
        op.create(name)
        assert op.page("/readyz").status_code == 200
