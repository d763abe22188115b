"""Placement, retries, keys, logs and metrics of a running router, on simulated engines."""

import json
import socket

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.dataplane import events_of, http, text_of, until
from tests.support.raw_http import Client, ScriptedEngine, whole
from tests.support.simulator import expected_text

SYSTEM = {"role": "system", "content": "You are a careful assistant. " * 40}
CHAT = "/v1/chat/completions"


def ask(router, messages):
    answer = router.post({"messages": messages, "max_tokens": 2}, CHAT)
    assert answer.status_code == 200, answer.text
    return answer.json()


def test_a_conversation_stays_with_its_cache_whichever_router_takes_the_turn(rig):
    pods = [rig.pod(None, "--max-sequences", "2", token_seconds=0.02) for _ in range(2)]
    first, second = rig.router(), rig.router()
    rig.start()
    messages = [SYSTEM, {"role": "user", "content": "a long question " * 100}]
    # With its system prompt's pod busy, the conversation begins where no hash would have put it.
    with first.stream({"messages": [SYSTEM, {"role": "user", "content": "hi"}], "max_tokens": 60000}, CHAT):
        busy = next(pod for pod in pods if pod.state()["inflight"])
        before = ask(first, messages)["usage"]["prompt_tokens"]
    until(lambda: not busy.state()["inflight"])
    [other] = [pod for pod in pods if pod is not busy]
    loads = {busy.address: 0, other.address: 1}
    with other.stream({"prompt": "a", "max_tokens": 60000}):  # once a router sees this, it has seen the rest
        until(lambda: {v["address"]: v["state"]["inflight"] for v in second.state()["members"]} == loads)
    messages += [{"role": "assistant", "content": "yes"}, {"role": "user", "content": "and then?"}]
    assert ask(second, messages)["usage"]["prompt_tokens_details"]["cached_tokens"] >= before - 32
    assert len(busy.engine.requests(CHAT)) == 1
    assert second.metric("tandem_router_prefix_hit_tokens_total") > 0


@pytest.mark.parametrize(("policy", "most"), [("prefix", 14), ("leastLoad", 9)])
def test_one_hot_prompt_cannot_swamp_a_pod(rig, policy, most):
    rig.configure(policy=policy)
    pods, router = [rig.pod(token_seconds=0.2) for _ in range(3)], rig.router()
    rig.start()
    for _ in range(24):
        rig.enter_context(router.stream({"prompt": "hot " * 200, "max_tokens": 60000}))
    assert max(pod.state()["inflight"] for pod in pods) <= most


def test_a_pod_whose_kv_is_nearly_full_is_spared_a_prompt_that_would_have_to_wait(rig):
    small = ("--block-size", "16", "--num-gpu-blocks-override", "128")
    pods, router = [rig.pod(engine_flags=small, token_seconds=0.2) for _ in range(2)], rig.router()
    rig.start()
    first, second = ([SYSTEM, {"role": "user", "content": word * 1500}] for word in ("one ", "two "))
    with router.stream({"messages": first, "max_tokens": 60000}, CHAT):
        until(lambda: max(view["state"]["kvUsage"] for view in router.state()["members"]) > 0.8)
        [idle] = [pod for pod in pods if not pod.state()["inflight"]]
        ask(router, second)
    assert len(idle.engine.requests(CHAT)) == 1


def test_short_prompts_avoid_the_pod_that_another_router_has_given_a_long_one(rig):
    pods = [rig.pod(prefill_seconds=0.02, token_seconds=0.02) for _ in range(2)]
    first, second = rig.router(), rig.router()
    rig.start()
    first.complete("timed " * 20, stream=True)
    second.await_speeds()
    rig.enter_context(first.send_and_stay({"prompt": "long " * 3000, "stream": True}))
    busy = until(lambda: next((pod for pod in pods if pod.state()["prompts"]["queuedTokens"]), None))
    [other] = [pod for pod in pods if pod is not busy]
    for _ in range(3):  # by the count of requests, this is the pod to avoid
        rig.enter_context(other.stream({"prompt": "a", "max_tokens": 60000}))
    loads = {busy.address: 1, other.address: 3}
    until(lambda: {view["address"]: view["state"]["inflight"] for view in second.state()["members"]} == loads)
    for number in range(4):
        ask(second, [{"role": "user", "content": f"question {number}"}])
    assert len(other.engine.requests(CHAT)) == 4


def test_prefill_pods_are_timed_through_decodes_hand_off(rig):
    prefills, decode, router = [rig.pod("prefill") for _ in range(2)], rig.pod("decode"), rig.router()
    rig.start()
    router.complete("abc " * 100, stream=True)
    timed = [pod.state()["prompts"]["timedTokens"] for pod in (*prefills, decode)]
    assert (min(timed[:2]), timed[2]) == (0, 0)
    assert 50 < max(timed) <= 101


def test_a_pod_that_dies_before_the_first_byte_costs_no_request(rig, background):
    rig.configure(policy="leastLoad")
    doomed, _, router = rig.pod(), rig.pod(), rig.router()
    rig.start()
    doomed.engine.set(frozen=True)
    answers = [background(router.complete, f"prompt {n}", stream=n < 4) for n in range(8)]
    until(lambda: doomed.state()["inflight"])
    doomed.engine.set(crash=True)
    for answer in answers:
        answer.result()


@pytest.mark.parametrize("victim", ["engine", "sidecar"])
def test_with_resuming_off_a_stream_whose_pod_dies_ends_with_an_error_event(rig, victim):
    rig.configure(resume=False)
    pod, router = rig.pod(token_seconds=0.02), rig.router()
    rig.start()
    with router.stream({"prompt": "a", "max_tokens": 60000}) as stream:
        (pod.engine if victim == "engine" else pod).kill()
        events = events_of("".join(stream.iter_text()))
    assert json.loads(events[-1])["error"]["code"] == "stream_broken"


def test_a_request_that_fails_engines_meets_two_at_most_and_the_client_hears_the_last(rig):
    engines = [rig.enter_context(ScriptedEngine()) for _ in range(4)]
    for engine in engines:
        engine.script = lambda _, connection: connection.sendall(whole(b"the engine's words", b"500 Oops"))
        rig.sidecar(engine.address)
    router = rig.router()
    rig.start()
    answer = router.post({"prompt": "poison"})
    assert (answer.status_code, answer.text) == (500, "the engine's words")
    assert sum(len(engine.requests) for engine in engines) == 2


def test_a_request_that_has_failed_one_engine_meets_no_third_if_the_seconds_pod_goes_with_it(rig):
    engines = [rig.enter_context(ScriptedEngine()) for _ in range(3)]

    def met():
        return sum(len(engine.requests) for engine in engines)

    def script(sidecar):
        return lambda _, peer: sidecar.kill() if met() == 2 else peer.sendall(whole(b"", b"500 Oops"))

    for engine in engines:
        engine.script = script(rig.sidecar(engine.address))
    router = rig.router()
    rig.start()
    answer = router.post({"prompt": "poison"})
    assert (met(), answer.status_code) == (2, 502)


def test_with_no_engine_the_answer_is_503_with_retry_after(rig):
    rig.pod(load_seconds=3600)
    router = rig.router()
    rig.start(wait=False)
    until(lambda: router.state() and http.get(f"{router.admin}/readyz").status_code == 200)
    answer = router.post({"prompt": "a"})
    assert (answer.status_code, answer.headers["retry-after"]) == (503, "1")


def test_a_pod_of_another_service_is_sent_nothing(rig):
    outsider, router = rig.pod(None, "--service-uid", "another"), rig.router()
    rig.start(wait=False)
    outsider.await_phase("ready")
    until(router.state)
    assert router.post({"prompt": "a"}).status_code == 503
    assert outsider.post({"prompt": "a"}, headers={"x-tandem-member": "uid/decode/"}).status_code == 421
    assert not [request for request in outsider.engine.requests() if '"a"' in request.body]


def test_the_request_timeout_is_a_live_setting(rig):
    pod, router = rig.pod(), rig.router()
    rig.start()
    rig.settings_file.write_text("not json")
    until(lambda: "stays in force" in router.log())
    router.complete("hello")
    rig.configure(requestTimeout=1, aFieldOfALaterRelease=1)
    until(lambda: "was read again" in router.log())
    pod.engine.set(frozen=True)
    assert router.post({"prompt": "a"}).status_code == 504


def test_keys_are_checked_at_every_hop_reloaded_live_and_never_logged_or_passed_on(rig):
    keys = rig.folder / "keys"
    keys.write_bytes(b"first-key\r\n\r\nsecond-key\r\n")
    prefill, decode = rig.pod("prefill", "--api-keys", keys), rig.pod("decode", "--api-keys", keys)
    router = rig.router("--api-keys", keys)
    rig.start()
    for part in (router, decode, prefill):
        for wrong in (
            {},
            {"authorization": "Bearer first"},
            {"authorization": "first-key"},
            {"x-api-key": ""},
        ):
            assert part.post({"prompt": "a"}, headers=wrong).json()["error"]["code"] == "invalid_api_key"
        assert http.get(f"{part.url}/v1/models").status_code == 401
    router.complete("a secret prompt", headers={"authorization": "bearer first-key"})
    router.complete("a secret prompt", headers={"x-api-key": "second-key"})
    assert decode.handoffs("transferred") == 2

    rig.replace(keys, "third-key")
    until(lambda: all("was read again" in part.log() for part in (router, decode, prefill)))
    assert router.post({"prompt": "a"}, headers={"x-api-key": "first-key"}).status_code == 401
    router.complete("a secret prompt", headers={"x-api-key": "third-key", "x-request-id": "last"})
    until(lambda: all('"last"' in part.log() for part in (router, decode, prefill)))
    logs = "".join(part.log() for part in (router, decode, prefill))
    seen = str([request.headers for pod in (prefill, decode) for request in pod.engine.requests()])
    assert not [word for word in ("first-key", "second-key", "third-key", "secret") if word in logs + seen]


def test_health_needs_no_key_but_takes_no_body_without_one(rig):
    keys = rig.folder / "keys"
    keys.write_text("key")
    parts = rig.pod(None, "--api-keys", keys), rig.router("--api-keys", keys)
    rig.start()
    for part in parts:
        for empty in ({}, {"content-length": "0"}):
            assert http.get(f"{part.url}/health", headers=empty).status_code == 200
        for framing in (b"content-length: 5\r\n\r\nhello", b"transfer-encoding: chunked\r\n\r\n0\r\n\r\n"):
            with Client(part.host, part.port) as client:
                assert client.send(b"GET /health HTTP/1.1\r\nhost: x\r\n" + framing).read().status == 401


@pytest.mark.parametrize("offered", ["mine-1", None, 'not "safe"'])
def test_one_request_id_and_the_trace_context_run_through_every_hop(rig, offered):
    prefill, decode, router = rig.pod("prefill"), rig.pod("decode"), rig.router()
    rig.start()
    headers = {"traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"}
    answer = router.complete("traced", headers=headers | ({"x-request-id": offered} if offered else {}))
    request_id = answer.headers["x-request-id"]
    assert (request_id == offered) == (offered == "mine-1")
    for pod in (prefill, decode):
        [seen] = [request.headers for request in pod.engine.requests() if "traced" in request.body]
        assert (seen["x-request-id"], seen["traceparent"]) == (request_id, headers["traceparent"])
    until(lambda: all(f'"requestId":"{request_id}"' in part.log() for part in (router, decode, prefill)))


def test_metrics_time_each_token_and_the_sidecars_hold_the_engines_too(rig):
    pod, router = rig.pod(token_seconds=1), rig.router()
    rig.start()
    # Tokens that are read together with the first have no gap, so the engine is slow until that has passed.
    with router.stream({"prompt": "hello", "max_tokens": 10}) as answer:
        pod.engine.set(token_seconds=0.002)
        answer.read()
    assert (answer.status_code, text_of(answer)) == (200, expected_text("hello", 10))
    for part, prefix in ((router, "tandem_router"), (pod, "tandem_sidecar")):
        until(lambda p=part, n=prefix: p.metric(f"{n}_requests_total", route="completions", status="200"))
        assert part.metric(f"{prefix}_time_to_first_token_seconds_count") == 1
        assert 0 < part.metric(f"{prefix}_inter_token_latency_seconds_count") <= 9
        assert part.metric(f"{prefix}_time_per_output_token_seconds_sum") > 0
        names = [
            family.name for family in text_string_to_metric_families(http.get(f"{part.admin}/metrics").text)
        ]
        assert len(names) == len(set(names))
    assert pod.metric("vllm:generation_tokens_total") >= 10


def test_every_hop_speaks_ipv6(rig):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    _, decode = rig.pod("prefill", host="::1"), rig.pod("decode", host="::1")
    router = rig.router(host="::1")
    rig.start()
    router.complete("hello")
    assert decode.handoffs("transferred") == 1


def test_requests_are_held_within_a_bound_until_a_pool_at_zero_wakes(rig, background):
    rig.configure(wakeTimeout=600, maxHeld=3)
    pod, router = rig.pod(), rig.router()
    rig.start()
    pod.kill()
    until(lambda: not router.sees(pod, "ready"))
    held = [background(router.complete, f"prompt {n}") for n in range(3)]
    until(lambda: router.state()["held"] == 3)
    refused = router.post({"prompt": "one too many"})
    assert (refused.status_code, "retry-after" in refused.headers) == (503, True)
    pod.start()
    for answer in held:
        answer.result()
    assert (router.state()["held"], router.state()["requests"]) == (0, 4)
