"""Canaries and live adapters under streaming load, in pods."""

import httpx
import pytest

from sandbox.process import wait_until
from tandem.state import ADMIN_PORT, read_router_state
from tests.support import shared_service, specs
from tests.support.argocd import health
from tests.support.commands import tandem
from tests.support.dataplane import http
from tests.support.serving import faults, new_weights, served
from tests.support.status import wait_event

FAST = {"env": faults(token_seconds=0.02)}


@pytest.fixture(scope="module")
def deployed(cluster, operator):
    model = {"adapterLoading": "live"}
    with served(cluster, "canary", gpus=4, model=model, engine=FAST, router={"replicas": 2}) as service:
        yield service


service, namespace = shared_service.service, shared_service.namespace


def canary_of(service):
    return service.status.get("rollout", {}).get("canary", {})


def test_a_canary_holds_until_it_is_promoted_and_a_failing_one_is_rolled_back(service, namespace):
    name, first = service.name, service.pods()
    with service.under_load(clients=6):
        service.edit(model=new_weights(), rollout={"canary": {"percent": 25}})
        # Sides are drawn at random, and with fewer requests the share would sometimes be out of range.
        wait_until(lambda: canary_of(service).get("canary", {}).get("requests", 0) >= 80, "its traffic", 400)

        canary, shown = canary_of(service), tandem(namespace, "status", name).stdout
        assert (
            0.1
            < canary["canary"]["requests"] / (canary["canary"]["requests"] + canary["stable"]["requests"])
            < 0.4
        )
        assert health(namespace.get("tdm", name))[0] == "Suspended"
        assert ["canary", "25%"] in [line.split()[:2] for line in shown.splitlines()], shown
        assert set(first) < set(service.pods())

        assert tandem(namespace, "promote", name).returncode == 0
        service.wait_ready()
        assert not set(first) & set(service.pods())
        wait_event(namespace, name, "Promoted")

        # Its engine starts and passes its probes, but not under the name that clients send.
        good = service.runs()
        service.edit(model={"name": "renamed"}, rollout={"canary": {"duration": "10m"}})
        assert "it failed" in service.wait_stalled("RolledBack")
        assert service.status["rollout"]["failure"]["reason"] == "CanaryFailed"

        assert tandem(namespace, "rollback", name).returncode == 0
        service.wait_ready()

    assert service.runs() == good
    table = tandem(namespace, "history", name).stdout.partition("\n\n")[0]
    outcomes = [line.split()[2] for line in table.splitlines()[-4:]]  # the other test may have run first
    assert outcomes == ["Completed", "Completed", "RolledBack", "Completed"]


def test_an_edit_of_live_adapters_restarts_nothing(service, namespace):
    url, before = namespace.service_url(service.name), service.runs()
    routers = [namespace.pod_url(pod, ADMIN_PORT) for pod in service.pods("router")]

    def adapters_seen_by(router):
        members = read_router_state(http.get(f"{router}/state").content).members
        return {each.state.pod: each.state.adapters for each in members}

    def edit(**uris):
        service.edit(model={"adapters": [{"name": name, "uri": uri} for name, uri in uris.items()]})
        service.wait_ready()
        # Ready goes by one router's view of each pod, and a request may reach the other.
        wait_until(lambda: adapters_seen_by(routers[0]) == adapters_seen_by(routers[1]), "both routers")

    def ask():
        body = {"model": "sql", "prompt": "a prompt " * 100, "max_tokens": 4}
        return httpx.post(f"{url}/v1/completions", json=body, trust_env=False, timeout=60).json()

    def listed():
        return [card["id"] for card in http.get(f"{url}/v1/models").json()["data"]]

    with service.under_load():
        edit(sql="hf://org/sql", broken="file:///no/such/folder")
        first = ask()
        assert (listed(), first["model"]) == ([specs.MODEL, "sql"], "sql")
        assert "cannot load broken" in "".join(service.status["warnings"])

        edit(sql="hf://org/sql-2")
        assert ask()["choices"][0]["text"] != first["choices"][0]["text"]

        edit()
        assert listed() == [specs.MODEL]

    assert service.runs() == before
