"""The concurrent hand-off, on simulated SGLang. Left alone, a side waits 300 s for its partner."""

import time

import openai
import pytest

from tests.support.dataplane import Rig, http, until
from tests.support.gpu_engines import sglang
from tests.support.raw_http import failing_on
from tests.support.simulator import MODEL, expected_text

PROMPT = "the quick brown fox jumps over the lazy dog"
MESSAGES = [{"role": "user", "content": PROMPT}]


def naming(prefill):
    return {"x-prefiller-host-port": prefill.address}


def is_idle(*pods):
    states = [pod.engine.state() for pod in pods]
    return not any(state["jobs"] or state["in_rooms"] for state in states)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("pair")) as rig:
        parts = sglang(rig, "prefill"), sglang(rig, "decode"), rig.router()
        rig.start()
        yield parts


def test_concurrent_requests_each_meet_in_a_room_of_their_own(pair, background):
    prefill, decode, router = pair
    before = decode.handoffs("transferred")
    for answer in [background(router.complete, f"{n} {PROMPT}", stream=n % 2 == 0) for n in range(24)]:
        answer.result()
    decode.complete(PROMPT)  # no header names a prefill
    assert decode.handoffs("transferred") == before + 25
    assert decode.state()["needsPrefill"]
    assert prefill.metric("sglang:realtime_tokens_total", mode="prefill_compute")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": MESSAGES, "max_tokens": 4}),
        ("/v1/messages", {"model": "m", "messages": MESSAGES, "max_tokens": 4}),
        ("/v1/responses", {"input": PROMPT, "max_output_tokens": 4}),
    ],
)
def test_every_generation_route_is_handed_off(pair, path, body):
    assert expected_text(MESSAGES, 4) in pair[2].post(body, path).text


def test_a_batch_is_handed_off_and_several_choices_are_refused(pair):
    router = pair[2]
    choices = router.post({"prompt": ["a b", "c d"], "max_tokens": 3}).json()["choices"]
    assert [choice["text"] for choice in choices] == [expected_text("a b", 3), expected_text("c d", 3)]
    refusal = router.post({"prompt": "a", "n": 2})
    assert (refusal.status_code, "n > 1" in refusal.text) == (400, True)


def test_a_client_chooses_no_host_room_or_rank(pair):
    prefill, decode, router = pair
    own = {"bootstrap_host": "127.0.0.9", "bootstrap_port": 1, "bootstrap_room": 7, "routed_dp_rank": 3}
    body = {"prompt": "mine", "max_tokens": 2} | own
    headers = {"x-override-bootstrap-host": "127.0.0.9", "x-data-parallel-rank": "0"}
    assert router.post(body, headers=headers).status_code == 200
    for pod in (prefill, decode):
        [seen] = [each for each in pod.engine.requests() if "mine" in each.body]
        assert f"{seen.json['bootstrap_host']}:{seen.json['bootstrap_port']}" == prefill.engine.side_channel
        assert (seen.json["bootstrap_room"] != 7, "routed_dp_rank" in seen.json) == (True, False)
        assert headers.keys().isdisjoint(seen.headers)
    with prefill.send_and_stay(body | {"prompt": "direct"}):
        [seen] = until(lambda: [each for each in prefill.engine.requests() if "direct" in each.body])
    assert seen.json["bootstrap_host"] == prefill.host
    assert [part.post({}, "/flush_cache").status_code for part in pair] == [404] * 3


def test_a_client_that_leaves_ends_both_sides(pair):
    prefill, decode, router = pair
    decode.engine.set(hanging_peers=[prefill.host])
    with router.send_and_stay({"prompt": PROMPT}):
        until(lambda: prefill.engine.state()["in_rooms"] and decode.engine.state()["jobs"])
    until(lambda: is_idle(prefill, decode))
    decode.engine.set(hanging_peers=[])


def test_whichever_side_fails_or_hangs_the_other_is_cancelled_and_another_prefill_serves(rig):
    short, other = sglang(rig, "prefill", "--context-length", "100"), sglang(rig, "prefill")
    decode = sglang(rig, "decode")
    rig.start()
    refusal = decode.post({"prompt": "word " * 200}, headers=naming(short))
    assert (refusal.status_code, "exceed the context of 100" in refusal.text) == (400, True)
    until(lambda: is_idle(decode))

    decode.engine.set(failing_peers=[short.engine.side_channel])
    decode.complete(PROMPT, stream=True, headers=naming(short))
    until(lambda: decode.verdicts() == {short.name: "broken", other.name: "proven"})
    decode.engine.set(failing_peers=[])
    until(lambda: decode.verdicts()[short.name] == "proven" and is_idle(short, decode))

    rig.configure(stallTimeout=4)
    decode.engine.set(hanging_peers=[short.engine.side_channel])
    other.engine.set(prefill_seconds=7 / 90)  # as long a wait, but one with a reason
    decode.complete("word " * 90, headers=naming(short))
    assert decode.verdicts() == {short.name: "broken", other.name: "proven"}
    rig.configure(stallTimeout=30)
    decode.engine.set(hanging_peers=[])
    other.engine.set(prefill_seconds=0)
    until(lambda: decode.verdicts()[short.name] == "proven")

    short.engine.set(crash_on_request=True)
    decode.complete(PROMPT, headers=naming(short))
    until(lambda: is_idle(other, decode))


def test_with_prefill_frozen_requests_fail_at_once_and_only_prefill_is_restarted(rig):
    prefill, decode, router = sglang(rig, "prefill"), sglang(rig, "decode"), rig.router()
    rig.start()
    prefill.engine.set(frozen=True)
    rig.configure(stallTimeout=5, restartAfter=5)
    assert decode.post({"prompt": PROMPT}).json()["error"]["code"] == "handoff_failed"
    rig.configure(stallTimeout=30, restartAfter=150)
    assert decode.post({"prompt": PROMPT}).json()["error"]["code"] == "no_prefill"
    assert router.post({"prompt": PROMPT}).status_code == 503
    assert (prefill.marked, decode.state()["phase"], decode.state()["restarts"]) == (True, "ready", 0)
    prefill.engine.restart()
    until(lambda: not prefill.marked)
    rig.settle()
    router.complete(PROMPT)


def test_a_request_that_has_failed_two_prefills_is_retried_by_neither_router_nor_client(rig):
    fronts = [failing_on(rig, sglang(rig, "prefill"), b"poison") for _ in range(2)]
    *decodes, router = sglang(rig, "decode"), sglang(rig, "decode"), rig.router()
    rig.start()
    # One proof settles a decode pod, which may not have seen the other prefill ready yet.
    until(lambda: all(len(http.post(f"{decode.admin}/verify").json()) == 2 for decode in decodes))
    client = rig.enter_context(openai.OpenAI(base_url=f"{router.url}/v1", api_key="none"))
    with pytest.raises(openai.InternalServerError, match="prefill answered 500: cannot do"):
        client.chat.completions.create(model=MODEL, messages=[{"role": "user", "content": "poison"}])
    assert [sum(b"poison" in request.body for request in front.requests) for front in fronts] == [1, 1]


def test_a_draining_prefill_stays_for_the_rooms_that_are_open(rig, background):
    prefill, decode = sglang(rig, "prefill"), sglang(rig, "decode")
    rig.start()
    decode.engine.set(hanging_peers=[prefill.host])
    answer = background(decode.complete, PROMPT, stream=True)
    until(lambda: prefill.engine.state()["in_rooms"])
    prefill.drain()
    drained = background(http.get, f"{prefill.admin}/drained")
    until(lambda: prefill.post({"prompt": "a", "max_tokens": 1}).status_code == 503)
    assert not drained.done()
    decode.engine.set(hanging_peers=[])
    answer.result()
    assert drained.result().status_code == 200


def test_a_long_warm_up_is_no_stall_and_without_a_prefill_pool_it_serves_alone(rig):
    rig.configure(stallTimeout=1, restartAfter=1)
    pod = sglang(rig, warming_up=True)
    rig.start(wait=False)
    until(lambda: "got 503" in pod.state().get("detail", ""))
    began = time.monotonic()
    until(lambda: pod.state()["phase"] != "starting" or time.monotonic() > began + 3)
    assert (pod.state()["phase"], pod.marked) == ("starting", False)
    rig.configure(stallTimeout=30, restartAfter=150)
    pod.engine.set(warming_up=False)
    pod.await_phase("ready")
    pod.complete(PROMPT)
    assert not pod.state()["needsPrefill"]
