"""Edits under streaming load, with GPUs to spare. Each test leaves one prefill and one decode pod."""

import pytest

from sandbox.process import wait_until
from tests.support import shared_service
from tests.support.serving import KV_KEY, faults, new_weights, served
from tests.support.status import wait_event


@pytest.fixture(scope="module")
def deployed(cluster, operator):
    with served(cluster, "spare", gpus=6) as service:
        yield service


service, namespace = shared_service.service, shared_service.namespace


def wait_pods(service, count):
    wait_until(lambda: len(service.pods()) == count, f"{count} engine pods", interval=0.1)


def test_new_weights_roll_both_pools_and_share_traffic_by_capacity(service, namespace):
    with service.under_load(clients=6) as load:
        before = service.runs()
        service.edit(
            decode={"replicas": 2, "batching": {"maxQueue": 99}},
            health={"stallTimeout": "40s"},
            router={"policy": "leastLoad"},
        )
        service.wait_ready()
        assert before.items() < service.runs().items()

        # Both keys serve side by side for as long as the rollout is paused.
        old = service.pods()
        service.edit(model=new_weights(), engine={"env": faults(load_seconds=3)})
        wait_pods(service, 5)
        service.edit(paused=True)
        wait_until(lambda: len({key for key, _ in load.handoffs}) == 2, "a hand-off within the new key", 300)
        assert set(old) < set(service.pods())
        engines = {pod: service.simulator(pod) for pod in service.pods("decode")}
        (new,) = engines.keys() - old
        wait_until(lambda: len(engines[new].requests("/v1/completions")) > 3, "traffic on the new key")
        start = {pod: engine.state()["received"] for pod, engine in engines.items()}
        load.wait_more(30)
        taken = {pod: engine.state()["received"] - start[pod] for pod, engine in engines.items()}
        assert 0.2 < taken[new] / sum(taken.values()) < 0.5, taken

        service.edit(paused=False, decode={"replicas": 1})
        service.wait_ready()

    assert not set(old) & set(service.pods())
    assert len({namespace.get("pod", pod)["metadata"]["labels"][KV_KEY] for pod in service.pods()}) == 1


@pytest.mark.long
def test_a_decode_edit_that_is_reverted_or_overtaken_touches_no_prefill(service, namespace):
    with service.under_load():
        before = service.runs()
        service.edit(decode={"env": faults(load_seconds=900)})
        wait_pods(service, 3)
        service.edit(decode={"env": None})
        service.wait_ready()
        assert service.runs() == before

        service.edit(decode={"env": faults(load_seconds=900)})
        wait_pods(service, 3)
        service.edit(decode={"env": None, "args": ["--seed", "1"]})
        service.wait_ready()

    assert before.keys() & service.runs().keys() == set(service.pods("prefill"))
    assert service.runs("prefill").items() < before.items()


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ({"decode": {"env": faults(crash_on_request=True)}}, "CrashLoop"),
        ({"decode": {"env": faults(frozen=True)}, "rollout": {"deadline": "10s"}}, "DeadlineExceeded"),
    ],
    ids=["crashes", "hangs"],
)
def test_a_bad_revision_is_rolled_back_in_both_pools(service, namespace, edit, cause):
    before, good = service.runs(), service.status
    spec = namespace.get("tdm", service.name)["spec"]

    with service.under_load():
        service.edit(model=new_weights(), **edit)
        bad = namespace.get("tdm", service.name)["spec"]
        message = service.wait_stalled("RolledBack")
        wait_until(lambda: service.pods() == list(before), "only the old pods")

        status = service.status
        assert status["rollout"]["failure"]["reason"] == cause
        assert status["rollout"]["failure"]["message"].rstrip(".") in message
        for role in ("prefill", "decode"):
            assert status[role]["currentRevision"] == good[role]["currentRevision"]
            assert (
                f"{role} from {status[role]['targetRevision']} to {good[role]['currentRevision']}" in message
            )
        assert namespace.get("tdm", service.name)["spec"] == bad
        assert wait_event(namespace, service.name, "RolledBack")["type"] == "Warning"

        service.edit(model={"revision": spec["model"].get("revision")}, decode={"env": None}, rollout=None)
        service.wait_ready()

    assert service.runs() == before
    assert "rollout" not in service.status


@pytest.mark.long
def test_prefill_is_removed_and_added_like_any_edit(service, namespace):
    with service.under_load() as load:
        service.edit(prefill=None)
        service.wait_ready()
        assert not service.pods("prefill")
        assert "prefill" not in service.status

        service.edit(prefill={})
        service.wait_ready()

    assert service.condition("KVTransfer")["status"] == "True"
    assert load.handoffs
