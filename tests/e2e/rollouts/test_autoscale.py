"""A service that scales on its load, from zero and back. LOAD_STEP_PLOT=FILE draws the step."""

import contextlib
import itertools
import os
from concurrent.futures import ThreadPoolExecutor, as_completed

import httpx

from sandbox.process import wait_until
from tests.support.load_step import plot, recording
from tests.support.serving import served
from tests.support.specs import MODEL
from tests.support.traffic import streaming_load

SCALE = {"min": 0, "scaleDownDelay": "10s"}
SPEC = {
    "prefill": {"autoscale": SCALE | {"max": 2, "targetTokens": 2000}},
    "decode": {"autoscale": SCALE | {"max": 3, "targetRequests": 4}},
    "router": {"maxHeld": 2},
    "kv": {"transfer": {"minPromptTokens": 0}},  # or decode may take the prompts that are to queue on prefill
}
FEW, MANY = 2, 16


def wait_size(service, role, count):
    def reached():
        pool = service.status[role]
        assert pool["desired"] == pool["ready"] == len(service.every_pod(role)) == count, pool
        return True

    wait_until(reached, f"{count} {role} replicas", 300)


def wait_asleep(service):
    for role in ("prefill", "decode"):
        wait_size(service, role, 0)


def post(url, prompt):
    body = {"model": MODEL, "prompt": prompt, "max_tokens": 1}
    return httpx.post(f"{url}/v1/completions", json=body, timeout=500, trust_env=False, verify=False)


def step_up_and_back(service, url):
    tallies, clients = [], []

    @contextlib.contextmanager
    def more_load(count):
        clients.append(count)
        with streaming_load(url, count, tokens=10) as tally:
            tallies.append(tally)
            yield tally
        clients.pop()

    with recording(service, lambda: sum(clients)) as samples:
        with more_load(FEW) as few:
            few.wait_more(3 * FEW)
            with more_load(MANY - FEW) as many:
                wait_size(service, "decode", 3)
                many.wait_more(2 * MANY)
            wait_size(service, "decode", 1)
            few.wait_more(FEW)
        wait_asleep(service)

    assert [failure for tally in tallies for failure in tally.failures] == []
    sizes = [size for size, _ in itertools.groupby(status["decode"]["desired"] for *_, status in samples)]
    peak = sizes.index(3)
    assert sizes == sorted(set(sizes[:peak])) + sorted(set(sizes[peak:]), reverse=True), "it flapped"
    if file := os.environ.get("LOAD_STEP_PLOT"):
        plot(samples, f"{sum(tally.answered for tally in tallies)} requests, none failed", file)


def overfill_the_hold(service, url):
    service.gpus.offer(0)
    with ThreadPoolExecutor(3) as pool:
        answers = (
            each.result() for each in as_completed([pool.submit(post, url, "Hello") for _ in range(3)])
        )
        refused = next(answers)
        service.gpus.offer(5)
        assert [answer.status_code for answer in answers] == [200, 200]
    assert (refused.status_code, "retry-after" in refused.headers) == (503, True)


def queue_work_on_prefill(service, url):
    with streaming_load(url, 1, tokens=10):  # keeps it awake
        wait_until(lambda: service.condition("KVTransfer").get("status") == "True", "the hand-off", 300)
        (prefill,) = service.pods("prefill")
        service.simulator(prefill).set(prefill_seconds=0.008)
        with ThreadPoolExecutor(2) as pool:
            answers = [pool.submit(post, url, " ".join([letter * 8] * 1500)) for letter in "ab"]
            wait_until(lambda: service.status["prefill"]["desired"] == 2, "a second prefill replica")
        assert [answer.result().status_code for answer in answers] == [200, 200]
    assert service.status["decode"]["desired"] == 1


def test_it_follows_its_load_from_zero_and_back(cluster, operator):
    with served(cluster, "elastic", gpus=5, **SPEC) as service:
        service.wait_ready()
        url = service.namespace.service_url(service.name)
        wait_asleep(service)
        assert (service.condition("Available")["reason"], service.condition("Ready")["status"]) == (
            "ScaledToZero",
            "True",
        )

        step_up_and_back(service, url)
        overfill_the_hold(service, url)
        queue_work_on_prefill(service, url)

        assert service.namespace.get("tdm", service.name)["metadata"]["generation"] == 1
