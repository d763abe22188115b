"""What the metrics show of a busy engine and of a frozen one."""

import itertools
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest

from tandem.engines.vllm.wire import read_metrics
from tests.contract.engines import BLOCK_SIZE, MAX_SEQUENCES, MODEL, eventually
from tests.contract.protocol import COMPLETIONS, ROUTES, endless, events, hand_over, kinds, request, story


def queue(engine):
    read = engine.scrape()
    return read("num_requests_running"), read("num_requests_waiting")


def test_these_metrics_exist_with_engine_and_model_labels(decode):
    read = decode.scrape()
    names = """num_preemptions_total prefix_cache_queries_total external_prefix_cache_hits_total
        prompt_tokens_cached_total request_success_total time_to_first_token_seconds_count
        nixl_bytes_transferred_count nixl_xfer_time_seconds_sum nixl_num_failed_notifications_total
        nixl_num_notifications_after_expiry_total"""
    for name in names.split():
        assert read(name, engine="0", model_name=MODEL) >= 0


def test_requests_beyond_the_batch_wait_and_all_end_when_their_clients_leave(decode):
    generated = decode.metric("generation_tokens_total")
    with ExitStack() as clients:
        for _ in range(MAX_SEQUENCES + 1):
            response = clients.enter_context(decode.stream(COMPLETIONS, endless(COMPLETIONS, "1")))
            assert response.status_code == 200
        eventually(lambda: queue(decode) == (MAX_SEQUENCES, 1))
        assert decode.metric("num_requests_waiting_by_reason", reason="capacity") == 1
    eventually(decode.idle)
    assert decode.metric("generation_tokens_total") - generated < 800


def test_a_request_that_is_not_streamed_ends_when_its_client_leaves(decode):
    generated = decode.metric("generation_tokens_total")
    sent = decode.http.build_request("POST", COMPLETIONS, json=endless(COMPLETIONS, "1"))
    head = f"POST {COMPLETIONS} HTTP/1.1\r\n" + "".join(f"{k}: {v}\r\n" for k, v in sent.headers.items())
    with socket.create_connection((sent.url.host, sent.url.port)) as client:
        client.sendall(head.encode() + b"\r\n" + sent.content)
        eventually(lambda: queue(decode) == (1, 0))
    eventually(decode.idle)
    assert decode.metric("generation_tokens_total") - generated < 800


def test_a_long_prefill_moves_kv_use_and_no_token_counter(decode):
    def reading():
        read = decode.scrape()
        return read("prompt_tokens_total") + read("generation_tokens_total"), read("kv_cache_usage_perc")

    tokens, usage = reading()[0], set()
    with ThreadPoolExecutor() as pool:
        body = {"prompt": list(range(5000, 5000 + 5 * BLOCK_SIZE)), "max_tokens": 1}
        answer = pool.submit(decode.post, COMPLETIONS, body)
        while (now := reading())[0] == tokens:
            usage.add(now[1])
        assert answer.result().status_code == 200
    assert now[0] - tokens == 5 * BLOCK_SIZE + 1
    assert len(usage - {0}) > 1


def test_the_counters_tell_when_a_prompt_has_been_evicted(decode):
    """Routers forget a prompt once as many tokens have been written as the cache holds."""

    def read():
        return read_metrics(decode.http.get("/metrics").content)

    def send(first, blocks):
        """Returns the tokens that it wrote."""
        before, prompt = read(), list(range(first, first + blocks * BLOCK_SIZE + 1))
        assert decode.post(COMPLETIONS, {"prompt": prompt, "max_tokens": 1}).status_code == 200
        eventually(lambda: read().progress == before.progress + len(prompt) + 1)
        return read().written_tokens - before.written_tokens

    assert (send(7500, 2), send(7500, 2)) == (2 * BLOCK_SIZE + 2, 2)
    began = read()
    assert began.cache_tokens
    firsts = itertools.count(8000)
    while read().written_tokens - began.written_tokens < began.cache_tokens:
        send(next(firsts), 5)
    assert send(7500, 2) == 2 * BLOCK_SIZE + 2


@pytest.mark.parametrize("route", ROUTES)
def test_a_core_frozen_while_idle_looks_idle_and_streams_get_their_head(decode, label, route):
    with ExitStack() as client:
        with decode.frozen():
            response = client.enter_context(decode.stream(route, request(route, label, 2)))
            assert response.status_code == 200
            assert decode.http.get("/health").status_code == 200
            assert decode.post("/tokenize", {"prompt": "1"}).status_code == 200
            assert queue(decode) == (0, 0)
        assert "error" not in kinds(events(response.iter_lines()))


def test_a_core_frozen_under_load_keeps_its_gauges_and_answers_nothing(decode):
    with decode.stream(COMPLETIONS, endless(COMPLETIONS, "1")):
        eventually(lambda: queue(decode) == (1, 0))
        with decode.frozen():
            with pytest.raises(httpx.ReadTimeout):
                decode.post(COMPLETIONS, request(COMPLETIONS, "1", 1), timeout=httpx.Timeout(60, read=1))
            assert decode.http.get("/health").status_code == 200
            assert queue(decode) == (1, 0)


def test_a_pull_from_a_frozen_prefill_waits_as_deferred_while_decode_serves_others(prefill, decode, label):
    body = request(COMPLETIONS, story(label, lines=2), 2)
    step = hand_over(prefill, COMPLETIONS, body)
    with ExitStack() as client:
        with prefill.frozen():
            response = client.enter_context(decode.stream(COMPLETIONS, body | step))
            eventually(lambda: decode.metric("num_requests_kv_fetch_by_stage", stage="in_progress") == 1, 20)
            assert decode.post(COMPLETIONS, request(COMPLETIONS, "1", 1)).status_code == 200
            assert queue(decode) == (0, 1)
            read = decode.scrape()
            assert read("num_requests_waiting_by_reason", reason="deferred") == 1
            assert read("num_requests_waiting_by_reason", reason="capacity") == 0
            assert read("kv_cache_usage_perc") > 0
        assert kinds(events(response.iter_lines())) == ["token", "[DONE]"]
