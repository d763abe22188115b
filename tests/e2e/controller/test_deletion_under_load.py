"""A pod that is deleted under streaming load costs no request."""

import pytest

from sandbox.process import wait_until
from tests.support import specs
from tests.support.cluster import fresh_namespace
from tests.support.traffic import streaming_load, wait_answer

NAME = "busy"


@pytest.fixture(scope="module")
def ns(cluster, operator):
    with fresh_namespace(cluster, NAME) as namespace:
        service = specs.simulated(
            NAME,
            engine={"env": [{"name": "SIMULATOR_FAULTS", "value": '{"token_seconds": 0.1}'}]},
            decode={"replicas": 2},
            router={"replicas": 2},
            # Far beyond the time for which the test waits: a pod that sits out its grace period fails it.
            health={"drainTimeout": "30m"},
        )
        namespace.apply(service)
        yield namespace


@pytest.mark.parametrize("role", ["decode", "prefill", "router"])
def test_a_deleted_pod_finishes_its_streams_and_goes(ns, role):
    ns.wait_condition(NAME, "Ready")
    url = ns.service_url(NAME)
    wait_answer(url)
    victim = ns.pods(NAME, role)[0]

    with streaming_load(url, clients=8, tokens=30) as load:
        load.wait_more(8)
        ns.delete("pod", victim)
        wait_until(lambda: not ns.find("pod", victim), f"{victim} to go", timeout=120)
        load.wait_more(8)

    assert load.failures == []
    assert load.answered >= 16
