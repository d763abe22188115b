"""Routers and sidecars under load, with broken engines, impatient clients and a log that nobody reads."""

import asyncio
import itertools
import random
import select
import subprocess
import sys
import threading
from collections import Counter

import aiohttp
import httpx
import openai
import pytest

from tests.support.dataplane import http, until
from tests.support.raw_http import Client, failing_on, post
from tests.support.simulator import MODEL

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what openai calls /v1/completions


def test_an_engine_that_fails_at_once_is_ejected_and_no_client_fails(rig, background):
    broken, _, router = rig.pod(), rig.pod(), rig.router()
    front = failing_on(rig, broken, b"client")  # its probe works, so it stays ready
    rig.start()
    numbers, done = itertools.count(), threading.Event()
    rig.callback(done.set)

    def client():
        while not done.is_set():
            router.complete(f"client {next(numbers)}", 8)

    clients = [background(client) for _ in range(16)]
    until(lambda: [view["state"]["pod"] for view in router.state()["members"] if view.get("ejected")])
    [view] = [view for view in router.state()["members"] if view["ejected"]]
    assert (view["state"]["pod"], view["state"]["phase"]) == (broken.name, "ready")
    begun = router.state()["requests"]
    until(lambda: router.state()["requests"] > begun + 32)
    tried = len(front.requests)
    until(lambda: len(front.requests) > tried, "another try")
    until(lambda: router.state()["requests"] > begun + 300)
    done.set()
    for each in clients:
        each.result()
    assert len(front.requests) - tried < 10


async def statuses_of(url, bodies):
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        async def status(body):
            async with session.post(url, json=body) as response:
                return response.status

        return Counter(await asyncio.gather(*map(status, bodies)))


@pytest.mark.parametrize("told", [["--max-sequences", "32"], []], ids=["slots known", "slots unknown"])
def test_600_requests_held_while_a_pool_wakes_are_all_answered(rig, background, told):
    rig.configure(wakeTimeout=600)
    pod, router = rig.pod(None, *told, engine_flags=("--max-num-seqs", "32"), frozen=True), rig.router()
    rig.start(wait=False)
    until(lambda: router.sees(pod, "starting"))
    bodies = [{"prompt": f"held {number}", "max_tokens": 16} for number in range(600)]
    answers = background(asyncio.run, statuses_of(f"{router.url}/v1/completions", bodies))
    until(lambda: router.state()["held"] == 600)
    pod.engine.start().set(frozen=False)
    assert answers.result() == {200: 600}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "roles", [[None] * 4, ["prefill", "prefill", "decode", "decode"]], ids=["pool", "pair"]
)
def test_a_request_that_kills_engines_kills_two_with_the_openai_clients_retries(rig, roles, stream):
    rig.configure(stallTimeout=600)  # so that no probe comes between
    pods, router = [rig.pod(role) for role in roles], rig.router()
    rig.start()
    for pod, role in zip(pods, roles, strict=True):
        if role == "decode":
            prove_both_prefills(pod)
    for pod in pods:
        pod.engine.set(crash_on_request=True)
    with openai.OpenAI(base_url=f"{router.url}/v1", api_key="none") as api, pytest.raises(openai.APIError):
        assert api.max_retries == 2
        list(api.completions.create(model=MODEL, prompt="poison", stream=stream))
    assert sum(map(has_crashed, pods)) == 2


def prove_both_prefills(decode):
    """Or its sidecar may yet try one by itself, and that proof would kill an engine too."""

    def verdicts():
        return [pair["verdict"] for pair in http.post(f"{decode.admin}/verify").json()]

    until(lambda: verdicts() == ["proven"] * 2)
    verdicts()  # it queues behind any proof that the sidecar began meanwhile


def has_crashed(pod):
    try:
        return http.get(f"{pod.engine.url}/health").status_code != 200
    except httpx.TransportError:
        return True


def test_a_log_that_nobody_reads_loses_lines_and_no_request(rig):
    router = rig.router("--members", "127.0.0.1:1")
    argv = [sys.executable, "-m", "tandem", *router.argv, "--listen", router.address]
    router.process = subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    (router.run_dir / "log").touch()
    until(router.state)
    request = post(b"", b"x-request-id: %b\r\n" % (b"x" * 128), b"/v1/completions")
    with Client(router.host, router.port) as client:

        def has_dropped_lines():
            client.socket.sendall(request * 1000)
            assert {client.read().status for _ in range(1000)} == {400}
            return router.metric("tandem_router_log_lines_dropped_total")

        until(has_dropped_lines)
    assert http.get(f"{router.admin}/livez").status_code == 200
    assert router.process.stdout.readline().startswith(b"{")


def test_clients_that_leave_at_any_moment_strand_no_blocks_on_prefill(rig, background):
    slow = {"lease": 600, "prefill_seconds": 0.00002, "pull_seconds": 0.005}  # no lease ends within the test
    prefill, decode, router = rig.pod("prefill", **slow), rig.pod("decode", **slow), rig.router()
    rig.start()

    def leave_early(seed):
        chance = random.Random(seed)
        for _ in range(40):
            body = {"prompt": f"{chance.random()} " * 40, "max_tokens": 500, "stream": chance.random() < 0.5}
            with router.send_and_stay(body) as client:
                select.select([client], [], [], chance.uniform(0, 0.15))

    for each in [background(leave_early, seed) for seed in range(12)]:
        each.result()
    assert decode.handoffs("client_left") > 20
    until(lambda: not any(pod.state()["inflight"] for pod in (prefill, decode)))
    until(lambda: prefill.engine.metric("vllm:kv_cache_usage_perc") == 0, "the release of all blocks")
