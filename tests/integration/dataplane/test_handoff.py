"""The two-step hand-off, and each way in which it fails, on simulated engines."""

import json
import socket
import time

import pytest

from tests.support.dataplane import Rig, events_of, http, text_of, until
from tests.support.raw_http import failing_on
from tests.support.simulator import expected_text, tokenize

PROMPT = "the quick brown fox jumps over the lazy dog " * 12
ANY_PREFILL = {"x-prefiller-url": "http://qwen-prefill:8000"}
OTHER_ROUTES = [
    ("/v1/chat/completions", {"messages": [{"role": "user", "content": PROMPT}], "min_tokens": 3}),
    ("/v1/messages", {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 4}),
    ("/v1/responses", {"input": PROMPT, "max_output_tokens": 4}),
]


def pulled(decode):
    return decode.engine.metric("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")


def naming(prefill):
    return {"x-prefiller-host-port": prefill.address}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("pair")) as rig:
        parts = rig.pod("prefill"), rig.pod("decode"), rig.router()
        rig.start()
        yield parts


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "header",
    [
        "x-prefiller-url: http://qwen-prefill:8000",
        "x-prefiller-url: http://qwen-prefill.ns.svc.cluster.local:8000/",
        "x-prefiller-host-port: qwen-prefill.ns:8000",
        "x-prefiller-host-port: {}",
        "x-prefiller-url: http://{}",
    ],
)
def test_a_header_makes_decode_pull_the_whole_prompt(pair, header, stream):
    prefill, decode, _ = pair
    name, value = header.format(prefill.address).split(": ")
    prompt, before = f"{time.time_ns()} {PROMPT}", pulled(decode)
    decode.complete(prompt, 8, stream=stream, headers={name: value})
    assert pulled(decode) - before == len(tokenize(prompt))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("path", "body"), OTHER_ROUTES)
def test_the_router_hands_off_on_every_generation_route(pair, path, body, stream):
    _, decode, router = pair
    before = decode.handoffs("transferred")
    answer = router.post(body | {"model": "simulated", "stream": stream}, path)
    assert answer.status_code == 200, answer.text
    assert decode.handoffs("transferred") == before + 1


def test_prefill_is_asked_for_one_token_and_decode_for_what_the_client_wrote(pair):
    prefill, decode, router = pair
    body = {
        "messages": [{"role": "user", "content": "hello \N{SNOWMAN}"}],
        "max_completion_tokens": 5,
        "min_tokens": 2,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    router.post(body, "/v1/chat/completions")
    first, second = (part.engine.requests("/v1/chat/completions")[-1].json for part in (prefill, decode))
    assert first.pop("kv_transfer_params")["do_remote_decode"] is True
    assert first == {"messages": body["messages"], "max_tokens": 1, "stream": False}
    assert second.pop("kv_transfer_params")["do_remote_prefill"] is True
    assert second == body | {"return_token_ids": True}  # for resuming


@pytest.mark.parametrize(
    "fields", [{"prompt": ["a b", "c d"]}, {"prompt": [[1], [2]]}, {"prompt": "a", "n": 2}]
)
def test_decode_serves_alone_what_a_handoff_cannot_carry(pair, fields):
    _, decode, router = pair
    before = decode.handoffs("not_carried")
    assert len(router.post(fields).json()["choices"]) == 2
    assert decode.handoffs("not_carried") == before + 1


def test_an_engines_refusal_reaches_the_client_untouched(pair):
    _, decode, router = pair
    body = {"model": "nope", "prompt": "a"}
    direct, routed = http.post(f"{decode.engine.url}/v1/completions", json=body), router.post(body)
    assert (routed.status_code, routed.content) == (404, direct.content)


def test_a_header_naming_anything_but_a_prefill_member_is_refused_and_never_dialled(pair):
    prefill, decode, router = pair
    with socket.create_server(("127.0.0.1", 0)) as trap:
        outsider = f"127.0.0.1:{trap.getsockname()[1]}"
        targets = [outsider, f"{prefill.address},{outsider}", f"{prefill.address}@{outsider}", decode.address]
        targets += [prefill.engine.address, f"127.0.0.1:{prefill.port + 1}", "qwen-prefill:1", "[", ":"]
        for target in targets:
            for part in (decode, router):
                for headers in ({"x-prefiller-host-port": target}, {"x-prefiller-url": f"http://{target}"}):
                    answer = part.post({"prompt": "a"}, headers=headers)
                    assert (answer.status_code, answer.json()["error"]["code"]) == (403, "unknown_prefill")
        trap.setblocking(False)
        with pytest.raises(BlockingIOError):
            trap.accept()


def test_a_clients_transfer_fields_reach_no_engine(pair):
    prefill, decode, _ = pair
    dial = {"do_remote_prefill": True, "do_remote_decode": True, "remote_host": "127.0.0.1", "remote_port": 1}
    body = {"prompt": "a", "bootstrap_host": "x", "disaggregated_params": {}, "kv_transfer_params": dial}
    body["vllm_xargs"] = {"kv_transfer_params": "x", "kept": 1}
    escaped = json.dumps(body).replace("kv_transfer", "kv\\u005ftransfer")
    for part in (prefill, decode):
        headers = {"content-type": "application/json"}
        assert http.post(f"{part.url}/v1/completions", content=escaped, headers=headers).status_code == 200
    at_prefill, at_decode = (part.engine.requests("/v1/completions") for part in (prefill, decode))
    at_prefill, at_decode = (
        [r.json for r in seen if "vllm_xargs" in r.body] for seen in (at_prefill, at_decode)
    )
    assert at_decode == [{"prompt": "a", "vllm_xargs": {"kept": 1}}]
    parameters = at_prefill[0].pop("kv_transfer_params")
    assert (parameters["do_remote_prefill"], parameters["remote_host"]) == (False, None)
    assert at_prefill == at_decode


def test_verify_runs_a_handoff_and_says_what_moved(pair):
    prefill, decode, _ = pair
    before = pulled(decode)
    [result] = http.post(f"{decode.admin}/verify").json()
    assert (result["prefill"], result["verdict"]) == (prefill.name, "proven")
    assert result["tokens"] == pulled(decode) - before > 16
    assert result["bytes"] > 0


def test_engines_with_different_kv_keys_are_never_paired(rig):
    prefill, decode = rig.pod("prefill", "--kv-key", "old"), rig.pod("decode", "--kv-key", "new")
    router = rig.router()
    rig.start()
    router.complete(PROMPT)
    decode.complete(PROMPT, headers=ANY_PREFILL)
    assert decode.post({"prompt": "a"}, headers=naming(prefill)).status_code == 403
    assert prefill.engine.state()["pulls"] == 0


def test_few_uncached_tokens_are_computed_on_decode(rig):
    rig.configure(minPromptTokens=100)
    _, decode, router = rig.pod("prefill"), rig.pod("decode"), rig.router()
    rig.start()
    router.complete("short")
    assert decode.handoffs("transferred") == 0
    router.complete(PROMPT * 4)
    assert decode.handoffs("transferred") == 1
    router.complete(PROMPT * 4)
    assert decode.handoffs("transferred") == 1


def test_an_idle_pair_hands_off_and_decode_computes_what_would_wait_long_for_prefill(rig):
    rig.configure(alwaysHandOff=False)
    _, decode, router = rig.pod("prefill", prefill_seconds=0.002), rig.pod("decode"), rig.router()
    rig.start()
    router.complete(PROMPT)
    assert decode.handoffs("transferred") == 1
    router.await_speeds()

    with router.send_and_stay({"prompt": "long " * 30000, "max_tokens": 1}):
        until(lambda: any(each["state"]["queuedTokens"] > 10000 for each in router.state()["members"]))
        router.complete("another " + PROMPT)

    assert decode.handoffs("transferred") == 1
    assert router.metric("tandem_router_dispatches_total", prefill="decode_sooner") == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("moment", ["prefilling", "pulling"])
def test_a_prefill_frozen_in_mid_handoff_costs_no_request_and_decode_is_not_blamed(
    rig, background, moment, stream
):
    rig.configure(stallTimeout=2, restartAfter=4)
    prefill, decode, router = rig.pod("prefill"), rig.pod("decode"), rig.router()
    rig.start()
    boot = decode.state()["boot"]
    if moment == "prefilling":
        prefill.engine.set(frozen=True)
        answer = background(router.complete, PROMPT, stream=stream)
    else:
        decode.engine.set(hanging_peers=[prefill.engine.side_channel])
        answer = background(router.complete, PROMPT, stream=stream)
        until(lambda: prefill.engine.state()["held_requests"])
        prefill.engine.set(frozen=True)
    answer.result()
    until(lambda: prefill.marked)
    assert decode.handoffs("transferred") == 0
    state = decode.state()
    assert (state["phase"], state["boot"], state["restarts"]) == ("ready", boot, 0)


def test_a_prefill_that_has_gone_is_replaced_by_another(rig):
    gone, other, decode = rig.pod("prefill"), rig.pod("prefill"), rig.pod("decode")
    rig.start()
    gone.kill()
    before = other.engine.state()["pulls"]
    decode.complete(PROMPT, headers=naming(gone))
    assert other.engine.state()["pulls"] == before + 1


@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_a_handoff_that_moves_nothing_is_found_avoided_and_cleared(rig, side):
    pods = {role: rig.pod(role, hollow_handoff=role == side) for role in ("prefill", "decode")}
    router, decode = rig.router(), pods["decode"]
    rig.start(wait=False)
    until(lambda: decode.verdicts() == {"prefill-0": "broken"})
    until(lambda: router.sees(decode, "ready"))
    router.complete(PROMPT)
    assert router.metric("tandem_router_dispatches_total", prefill="none_usable") == 1
    pods[side].engine.set(hollow_handoff=False)
    rig.settle()
    router.complete(PROMPT)
    assert decode.handoffs("transferred") == 1


def test_a_proven_pair_that_stops_moving_kv_is_found_through_its_traffic(rig):
    _, decode, router = rig.pod("prefill"), rig.pod("decode"), rig.router()
    rig.start()
    decode.engine.set(hollow_handoff=True)
    until(lambda: router.complete(f"{time.time()} {PROMPT}") and decode.verdicts() == {"prefill-0": "broken"})
    assert "no KV moved" in decode.state()["pairs"][0]["detail"]


@pytest.mark.parametrize("fault", ["failing_peers", "hanging_peers"])
def test_one_broken_pair_is_named_avoided_and_cleared(rig, fault):
    rig.configure(stallTimeout=2)
    bad, good, decode, router = rig.pod("prefill"), rig.pod("prefill"), rig.pod("decode"), rig.router()
    rig.start()
    decode.engine.set(**{fault: [bad.engine.side_channel]})
    chat = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 4, "stream": True}
    *events, _ = events_of(decode.post(chat, "/v1/chat/completions", naming(bad)).text)
    said = "".join(json.loads(event)["choices"][0]["delta"].get("content", "") for event in events)
    assert said == expected_text(chat["messages"], 4)
    assert decode.verdicts() == {bad.name: "broken", good.name: "proven"}
    for number in range(8):
        router.complete(f"{number} {PROMPT}")
    assert decode.handoffs("transferred") == 8
    decode.engine.set(**{fault: []})
    until(lambda: decode.verdicts()[bad.name] == "proven")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("path", "body"), OTHER_ROUTES)
def test_a_failed_pull_is_recomputed_on_every_route(rig, path, body, stream):
    prefill, decode = rig.pod("prefill"), rig.pod("decode")
    rig.start()
    decode.engine.set(failing_peers=[prefill.engine.side_channel])
    answer = decode.post(body | {"model": "simulated", "stream": stream}, path, ANY_PREFILL)
    assert answer.status_code == 200
    assert '"error":{' not in answer.text.replace(" ", "")
    assert decode.handoffs("pull_failed") == 1


@pytest.mark.parametrize(("side", "outcome"), [("prefill", "prefill_failed"), ("decode", "pull_failed")])
def test_a_failed_handoff_is_logged_by_request_id_and_without_the_prompt_that_an_engine_quotes(
    rig, side, outcome
):
    pods = {role: rig.pod(role) for role in ("prefill", "decode")}
    failing_on(rig, pods[side], b"confidential")
    rig.start()
    pods["decode"].post({"prompt": "confidential"}, headers=ANY_PREFILL | {"x-request-id": "mine-1"})
    until(lambda: f"request mine-1 has no hand-off from prefill-0 ({outcome})" in pods["decode"].log())
    # Lines are written after the answer, and a request's access line comes last.
    until(lambda: all('"requestId":"mine-1"' in pod.log() for pod in pods.values()))
    assert not [role for role, pod in pods.items() if "confidential" in pod.log()]


def test_a_restarted_prefill_is_proven_again(rig):
    prefill, decode = rig.pod("prefill"), rig.pod("decode")
    rig.start()
    [before] = decode.state()["pairs"]
    prefill.engine.restart()
    until(lambda: prefill.state()["boot"] != before["boot"])
    rig.settle()
    until(lambda: before["boot"] not in [pair["boot"] for pair in decode.state()["pairs"]])  # on a tick
    assert [pair["boot"] for pair in decode.state()["pairs"]] == [prefill.state()["boot"]]


@pytest.mark.parametrize("delayed", ["prefill", "decode"])
def test_a_handoff_delayed_past_half_its_lease_is_recomputed(rig, background, delayed):
    pods = {role: rig.pod(role, lease=3) for role in ("prefill", "decode")}
    rig.start()
    prefill, decode = pods["prefill"].engine, pods["decode"]
    prefill.set(frozen=True)
    answer = background(decode.complete, PROMPT, headers=ANY_PREFILL)
    until(lambda: any(PROMPT in request.body for request in prefill.requests()))
    pods[delayed].pause()
    prefill.set(frozen=False)
    until(lambda: prefill.state()["expired_leases"])
    pods[delayed].resume()
    answer.result()
    assert prefill.state()["expired_pulls"] == 0
    assert decode.handoffs("transferred") == 0


def test_a_long_prefill_does_not_count_against_the_lease(rig):
    prefill, decode = rig.pod("prefill", lease=4), rig.pod("decode", lease=4)
    rig.start()
    prefill.engine.set(prefill_seconds=3 / len(tokenize(PROMPT)))
    decode.complete(PROMPT, headers=ANY_PREFILL)
    assert decode.handoffs("transferred") == 1


def test_blocks_are_not_used_after_decode_has_been_frozen_for_their_lease(rig, background):
    prefill, decode = rig.pod("prefill", lease=3), rig.pod("decode", lease=3)
    rig.start()
    decode.engine.set(frozen=True)
    answer = background(decode.post, {"prompt": PROMPT, "max_tokens": 4}, headers=ANY_PREFILL)
    until(lambda: prefill.engine.state()["expired_leases"])
    decode.engine.set(frozen=False)
    assert text_of(answer.result()) == expected_text(PROMPT, 4)
    assert decode.handoffs("expired") == 1


def test_a_client_that_leaves_between_the_calls_has_its_blocks_released(rig):
    prefill, decode = rig.pod("prefill", lease=600), rig.pod("decode", lease=600)
    rig.start()
    prefill.engine.set(frozen=True)
    client = decode.send_and_stay({"prompt": PROMPT}, headers=f"x-prefiller-host-port: {prefill.address}\r\n")
    until(lambda: prefill.state()["inflight"])
    # With prefill's sidecar paused, the blocks are held and the answer is not yet on its way.
    until(lambda: any(PROMPT in request.body for request in prefill.engine.requests()))
    prefill.pause()
    prefill.engine.set(frozen=False)
    until(lambda: prefill.engine.state()["held_requests"] == 1)
    decode.pause()
    client.close()
    prefill.resume()
    until(lambda: not prefill.state()["inflight"])
    decode.resume()
    until(lambda: prefill.engine.state()["held_requests"] == 0)
    assert decode.handoffs("client_left") == 1


def test_a_client_that_leaves_during_a_long_prefill_ends_it(rig):
    prefill, decode = rig.pod("prefill"), rig.pod("decode")
    rig.start()
    prefill.engine.set(prefill_seconds=10)
    with decode.send_and_stay({"prompt": PROMPT}, headers=f"x-prefiller-host-port: {prefill.address}\r\n"):
        until(lambda: prefill.state()["queuedTokens"])
    until(lambda: prefill.engine.state()["aborted"] == 1)
    assert prefill.engine.state()["held_requests"] == 0
