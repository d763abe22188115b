"""Tenants on real routers and sidecars: their turns, their limits, their priority and their responses."""

import contextlib
import json
from operator import itemgetter

import openai
import pytest

from tests.support.dataplane import http, until
from tests.support.simulator import MODEL
from tests.support.tenants import access_line, counted, give_keys, key_of, mixed_run

ENDLESS = {"prompt": "a", "max_tokens": 60000, "stream": True}
SHORT = {"prompt": "a b c", "max_tokens": 2}


def hold(stack, front, tenant, count=1):
    """Streams that end when their sockets are closed."""
    header = "".join(f"{name}: {value}\r\n" for name, value in key_of(tenant).items())
    return [stack.enter_context(front.send_and_stay(ENDLESS, headers=header)) for _ in range(count)]


def load(pod):
    return itemgetter("inflight", "running", "waiting")(pod.state())


def await_known_full(pod):
    """Until the sidecar has read that the engine has a queue, it tries whether the engine takes more."""
    until(lambda: pod.metric("vllm:num_requests_waiting") == 1)
    for _ in range(3):  # one reading may be under way, and each is acted on a moment later
        before = pod.state()["writtenTokens"]
        until(lambda before=before: pod.state()["writtenTokens"] > before)


def start(rig, *, slots=2, routers=1, **settings):
    rig.configure(**settings)
    pod = rig.pod(
        None, "--max-sequences", slots, engine_flags=["--max-num-seqs", str(slots)], token_seconds=0.01
    )
    fronts = [rig.router() for _ in range(routers)]
    give_keys(rig, "flood", "light", "default")
    rig.start()
    return pod, *fronts


def test_a_light_tenant_passes_a_full_queue_and_it_is_the_flood_that_is_refused(rig, background):
    pod, router = start(rig, decode={"maxQueue": 10})
    with contextlib.ExitStack() as stack:
        running = hold(stack, router, "flood", 3)  # two in the batch, and one ready for it
        await_known_full(pod)
        hold(stack, router, "flood", 9)
        until(lambda: load(pod) == (12, 2, 10))
        assert router.post(SHORT, headers=key_of("flood")).status_code == 429

        light = background(router.post, SHORT, headers=key_of("light") | {"x-request-id": "light"})
        until(lambda: pod.metric("tandem_sidecar_refusals_total", reason="queue_full") == 2)
        for client in running[:2]:
            client.close()

        assert light.result().status_code == 200
        assert pod.state()["waiting"] >= 7  # the flood's, which came earlier
    line = access_line(router, "light")
    assert (line["tenant"], line["completionTokens"], line["queueMs"] > 0) == ("light", 2, True)


def test_with_one_tenant_the_engine_is_given_every_request(rig):
    pod, router = (
        rig.pod(None, "--max-sequences", 2, engine_flags=["--max-num-seqs", "2"], token_seconds=0.01),
        rig.router(),
    )
    give_keys(rig, "flood")
    rig.start()
    with contextlib.ExitStack() as stack:
        hold(stack, router, "flood", 12)
        until(lambda: sum("60000" in each.body for each in pod.engine.requests()) == 12)


@pytest.mark.timeout(200)
def test_a_low_priority_that_is_passed_over_gets_429(rig, background):
    pod, router = start(rig, tenants=[{"name": "flood", "priority": 5}])
    with contextlib.ExitStack() as stack:
        first, *_ = hold(stack, router, "flood", 3)
        until(lambda: pod.state()["inflight"] == 3)
        await_known_full(pod)
        hold(stack, router, "flood", 2)
        low = background(router.post, SHORT, headers=key_of("light"))
        until(lambda: pod.state()["inflight"] == 6)
        first.close()
        assert (low.result().status_code, low.result().json()["error"]["code"]) == (429, "queue_timeout")


def test_max_requests_holds_over_two_routers_and_cuts_no_stream(rig):
    pod, *routers = start(rig, slots=64, routers=2, tenants=[{"name": "flood", "maxRequests": 20}])
    with contextlib.ExitStack() as stack:
        for _ in range(20):
            for router in routers:
                hold(stack, router, "flood")

        def refused():
            return sum(
                each.metric("tandem_router_refusals_total", reason="rate_limit_exceeded") for each in routers
            )

        until(lambda: refused() + pod.state()["inflight"] == 40)
        assert 17 <= pod.state()["inflight"] <= 23
        assert routers[0].post(SHORT, headers=key_of("light")).status_code == 200
    for router in routers:
        until(lambda r=router: r.post(SHORT, headers=key_of("flood")).status_code == 200)


@pytest.mark.parametrize("used", [1, 2])
def test_tokens_per_minute_holds_however_clients_spread_over_the_routers(rig, background, used):
    _, *routers = start(rig, slots=64, routers=2, tenants=[{"name": "flood", "tokensPerMinute": 8000}])

    def until_refused(router):
        with openai.OpenAI(base_url=f"{router.url}/v1", api_key="key-of-flood", max_retries=0) as api:
            for _ in range(200):
                try:
                    api.chat.completions.create(
                        model=MODEL, messages=[{"role": "user", "content": "word " * 60}], max_tokens=20
                    )
                except openai.RateLimitError as error:
                    return error.response.headers
        raise AssertionError("it was never refused")

    for clients in (8, 1):  # the second round takes what the first one's guesses held back
        refusals = [
            each.result() for each in [background(until_refused, routers[n % used]) for n in range(clients)]
        ]

    prompt, _, completion = counted(routers, tenant="flood")
    assert prompt + completion == pytest.approx(8000, rel=0.15)
    assert (refusals[0]["x-ratelimit-limit-tokens"], refusals[0]["x-ratelimit-remaining-tokens"]) == (
        "8000",
        "0",
    )
    assert 1 <= int(refusals[0]["retry-after"]) <= 60


def test_an_edit_of_keys_and_limits_restarts_nothing(rig):
    _, router = start(rig)
    rig.replace(rig.folder / "api-keys", "not a key at all\nnew: key-of-new\nlight: key-of-light\n")
    rig.configure(tenants=[{"name": "new", "tokensPerMinute": 1}, {"name": "gone"}])
    until(lambda: router.post(SHORT, headers=key_of("new")).status_code == 429)
    assert [router.post(SHORT, headers=key_of(name)).status_code for name in ("light", "flood")] == [200, 401]
    assert (router.state()["keys"]["ignoredLines"], router.state()["keys"]["keyless"]) == ([1], ["gone"])


@pytest.mark.parametrize(
    ("body", "header", "given"),
    [({}, None, -3), ({"priority": -99}, None, -3), ({}, "-99", -3), ({"priority": 7}, None, 7)],
)
def test_the_engine_gets_the_tenants_priority_or_a_lower_one(rig, body, header, given):
    rig.configure(tenants=[{"name": "light", "priority": 3}])
    pod, router = rig.pod(None, "--engine-option", "priority=true"), rig.router()
    give_keys(rig, "light")
    rig.start()
    headers = key_of("light") | {"x-request-id": "own"} | ({"x-vllm-priority": header} if header else {})
    assert router.post(SHORT | body, headers=headers).status_code == 200
    (received,) = (each for each in pod.engine.requests() if each.headers.get("x-request-id") == "own")
    assert (received.json["priority"], "x-vllm-priority" in received.headers) == (given, False)


def test_a_stored_response_is_its_tenants_alone(rig):
    pods = [rig.pod(env={"VLLM_ENABLE_RESPONSES_API_STORE": "1"}) for _ in range(2)]
    router = rig.router()
    give_keys(rig, "flood", "light", "default")
    rig.start()

    def create(tenant, **fields):
        return router.post({"input": "a", "max_output_tokens": 2} | fields, "/v1/responses", key_of(tenant))

    own, plain = create("light").json()["id"], create("default").json()["id"]
    assert (
        create("default", request_id=own).json()["id"] != own != create("flood", request_id=own).json()["id"]
    )
    for response, owner in ((own, "light"), (plain, "default")):
        for tenant in ("flood", "light", "default"):
            status = 200 if tenant == owner else 404
            asked = [
                http.get(f"{front.url}/v1/responses/{response}", headers=key_of(tenant))
                for front in (router, *pods)
            ]
            assert (asked[0].status_code, min(each.status_code for each in asked[1:])) == (status, status)
            assert create(tenant, previous_response_id=response).status_code == status


@pytest.mark.parametrize("resume", [True, False])
def test_the_tokens_counted_are_those_that_clients_were_told_through_a_pair(rig, resume):
    rig.configure(resume=resume, model=MODEL)
    prefill, _, router = (
        rig.pod("prefill", prefill_seconds=0.005),
        rig.pod("decode", pull_seconds=0.05),
        rig.router(),
    )
    give_keys(rig, "light", "flood")
    rig.start()

    totals = mixed_run(router, MODEL, key_of("light"))
    until(lambda: counted([router], tenant="light", model=MODEL)[::2] == totals)

    body = {"prompt": "secret " * 40, "max_tokens": 2, "stream": True}
    answer = router.post(body, headers=key_of("flood") | {"x-request-id": "timed"})
    line = access_line(router, "timed")
    assert (line["prefillPod"], line["prefillMs"] >= 200, line["transferMs"] >= 50) == (
        prefill.name,
        True,
        True,
    )
    assert line["queueMs"] + line["prefillMs"] + line["transferMs"] <= line["firstTokenMs"] <= line["ms"]
    assert "secret" not in json.dumps(line) and "x-tandem-timing" not in answer.headers


def test_a_resumed_stream_is_counted_once(rig):
    pods, router = [rig.pod(token_seconds=0.3), rig.pod(token_seconds=0.3)], rig.router()
    rig.start()
    with router.stream({"prompt": "a b c", "max_tokens": 200}) as answer:
        lines = answer.iter_lines()
        next(lines)
        serving, other = sorted(pods, key=lambda pod: -pod.state()["inflight"])
        other.engine.set(token_seconds=0.02)  # the first is slow, so that it cannot finish before the kill
        serving.engine.kill()
        assert "usage" not in "".join(lines)
    until(lambda: counted([router])[::2] == (3, 200))
    assert router.metric("tandem_router_streams_resumed_total") == 1
