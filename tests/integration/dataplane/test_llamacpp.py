"""A real llama.cpp with two slots, under more clients than it can serve."""

import os
import signal

import pytest

from sandbox.engines import run_llamacpp
from tests.support.dataplane import http, until
from tests.support.llamacpp import add_pod
from tests.support.run import or_skip
from tests.support.tenants import counted, give_keys, key_of, mixed_run

ENDLESS = {"prompt": "Once upon a time", "ignore_eos": True}


@pytest.fixture
def engine():
    # At the end of this context a request would end by itself, long after the test has timed out.
    with or_skip(), run_llamacpp("--ctx-size", "16384") as engine:
        yield engine.wait_healthy()


def busy_slots(engine):
    return sum(slot["is_processing"] for slot in http.get(f"{engine.url}/slots").json())


def test_100_clients_with_no_token_limit_are_bounded_and_free_their_slots_on_leaving(rig, engine):
    rig.configure(decode={"maxQueue": 20})
    pod = rig.sidecar(f"127.0.0.1:{engine.port}", "--max-sequences", "2", engine="llamacpp")
    router = rig.router()
    rig.start()
    boot = pod.state()["boot"]
    clients = [rig.enter_context(router.send_and_stay(ENDLESS | {"stream": n % 2 == 0})) for n in range(100)]
    until(lambda: router.metric("tandem_router_requests_total", status="429") == 78)
    assert (pod.state()["inflight"], pod.state()["waiting"]) == (22, 20)
    until(lambda: busy_slots(engine) == 2)
    assert router.post(ENDLESS).headers["retry-after"] == "1"
    assert [http.get(f"{pod.admin}/{probe}").status_code for probe in ("readyz", "livez")] == [200, 200]

    for client in clients:
        client.close()
    until(lambda: not pod.state()["inflight"])
    assert router.post({"prompt": "The capital of France is", "max_tokens": 2}).status_code == 200
    until(lambda: busy_slots(engine) == 0)
    state = pod.state()
    assert (state["phase"], state["boot"], state["restarts"]) == ("ready", boot, 0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_slot_while_another_goes_on(rig, engine, stream):
    pod = rig.sidecar(f"127.0.0.1:{engine.port}", "--max-sequences", "2", engine="llamacpp")
    rig.start()
    with pod.send_and_stay(ENDLESS | {"stream": True}):
        with pod.send_and_stay(ENDLESS | {"stream": stream}):
            until(lambda: busy_slots(engine) == 2)
        answer = pod.post(
            {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}, "/v1/chat/completions"
        )
        assert answer.json()["choices"]


def without_ids_and_times(value):
    if isinstance(value, list):
        return [without_ids_and_times(item) for item in value]
    if not isinstance(value, dict):
        return value
    varying = ("id", "created", "created_at", "completed_at", "timings")
    return {key: None if key in varying else without_ids_and_times(item) for key, item in value.items()}


def test_an_answer_put_together_from_a_stream_is_what_llamacpp_itself_gives(rig, engine):
    pod = rig.sidecar(f"127.0.0.1:{engine.port}", engine="llamacpp")
    rig.start()
    messages = [{"role": "user", "content": "Hi"}]
    for path, body in [
        ("/v1/completions", {"prompt": "Hi", "logprobs": 2}),
        ("/v1/completions", {"prompt": "1, 2, 3,", "stop": ["5"]}),
        ("/v1/completions", {"prompt": "word " * 9000}),
        ("/v1/chat/completions", {"messages": messages, "logprobs": True, "stream": False}),
        ("/v1/chat/completions", {"messages": "no list"}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 4}),
        ("/v1/messages", {"messages": messages}),
        ("/completion", {"prompt": "Hi", "n_probs": 2, "return_tokens": True, "id_slot": 0}),
        ("/completion", {"prompt": ["Hi", "1, 2,"], "id_slot": 0}),
    ]:
        body |= {"max_tokens": 4, "temperature": 0, "cache_prompt": False}
        direct, assembled = http.post(engine.url + path, json=body), pod.post(body, path)
        assert assembled.status_code == direct.status_code
        assert without_ids_and_times(assembled.json()) == without_ids_and_times(direct.json())


def test_a_frozen_llamacpp_is_marked_for_restart(rig, engine):
    pod = rig.sidecar(f"127.0.0.1:{engine.port}", engine="llamacpp")
    rig.start()
    os.kill(engine.process.pid, signal.SIGSTOP)
    rig.configure(stallTimeout=1, restartAfter=2)
    until(lambda: pod.marked)
    assert pod.state()["phase"] == "stalled"


def test_the_tokens_counted_are_those_that_clients_were_told(rig):
    add_pod(rig)
    router = rig.router()
    give_keys(rig, "search", "chat")
    rig.start()
    totals = mixed_run(router, "any", key_of("search"))
    until(lambda: counted([router], tenant="search")[::2] == totals)
