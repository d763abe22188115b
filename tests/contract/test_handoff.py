"""The two-step hand-off between healthy engines."""

import pytest

from tests.contract.engines import BLOCK_BYTES, BLOCK_SIZE, BLOCKS, eventually
from tests.contract.protocol import COMPLETIONS, ROUTES, events, hand_over, kinds, request, story, text_of

SOURCES = ("external_kv_transfer", "local_cache_hit", "local_compute")


def prompt_tokens(engine):
    read = engine.scrape()
    return [read("prompt_tokens_by_source_total", source=source) for source in SOURCES]


def growth(before, after):
    return [new - old for old, new in zip(before, after, strict=True)]


def test_a_token_list_is_pulled_whole_and_counted_by_the_time_of_the_answer(prefill, decode):
    body = {"prompt": list(range(1000, 1000 + BLOCK_SIZE + 20)), "max_tokens": 1, "ignore_eos": True}
    step = hand_over(prefill, COMPLETIONS, body)
    params = step["kv_transfer_params"]
    assert (params["do_remote_prefill"], params["do_remote_decode"]) == (True, False)
    assert params["remote_host"] == "127.0.0.1"
    assert params["remote_port"] != prefill.http.base_url.port
    assert [len(group) for group in params["remote_block_ids"]] == [2]
    before, moved = prompt_tokens(decode), decode.metric("nixl_bytes_transferred_sum")

    decode.post(COMPLETIONS, body | step).raise_for_status()

    assert growth(before, prompt_tokens(decode)) == [BLOCK_SIZE + 20, 0, 0]
    assert decode.metric("nixl_bytes_transferred_sum") - moved == 2 * BLOCK_BYTES


@pytest.mark.parametrize("route", ROUTES)
def test_a_handoff_gives_the_text_of_one_engine(prefill, decode, label, route):
    body = request(route, story(label, lines=6))
    before = prompt_tokens(decode)
    answer = decode.post(route, body | hand_over(prefill, route, body)).json()
    pulled, _, computed = growth(before, prompt_tokens(decode))
    assert (pulled > 40, computed) == (True, 0)
    assert text_of(route, answer) == text_of(route, prefill.post(route, body).json())


@pytest.mark.parametrize("route", ROUTES)
def test_a_handoff_can_be_streamed(prefill, decode, label, route):
    body = request(route, story(label, lines=2), 2)
    before = prompt_tokens(decode)
    with decode.stream(route, body | hand_over(prefill, route, body)) as response:
        assert kinds(events(response.iter_lines()))[-1] in ("[DONE]", "response.incomplete", "message_stop")
    pulled, _, computed = growth(before, prompt_tokens(decode))
    assert (pulled > 20, computed) == (True, 0)


def test_decode_pulls_only_what_it_has_not_cached(prefill, decode):
    body = {"prompt": list(range(2000, 2000 + BLOCK_SIZE + 20)), "max_tokens": 1}
    decode.post(COMPLETIONS, body).raise_for_status()
    before = prompt_tokens(decode)
    decode.post(COMPLETIONS, body | hand_over(prefill, COMPLETIONS, body)).raise_for_status()
    assert growth(before, prompt_tokens(decode)) == [20, BLOCK_SIZE, 0]


def test_another_prompts_blocks_give_wrong_text_with_200(prefill, decode, label):
    green, purple = (request(COMPLETIONS, story(label, colour, lines=6)) for colour in ("green", "purple"))
    swapped = decode.post(COMPLETIONS, purple | hand_over(prefill, COMPLETIONS, green))
    assert swapped.status_code == 200
    answers = [text_of(COMPLETIONS, prefill.post(COMPLETIONS, body).json()) for body in (green, purple)]
    assert text_of(COMPLETIONS, swapped.json()) == answers[0] != answers[1]


def test_blocks_are_held_unseen_by_the_queue_gauges_until_they_are_pulled(prefill, decode, label):
    eventually(lambda: prefill.metric("kv_cache_usage_perc") == 0)
    expired = prefill.metric("nixl_num_kv_expired_reqs_total")
    body = request(COMPLETIONS, story(label, lines=2), 1)
    step = hand_over(prefill, COMPLETIONS, body)
    assert prefill.metric("kv_cache_usage_perc") > 0
    assert prefill.idle()

    decode.post(COMPLETIONS, body | step).raise_for_status()

    eventually(lambda: prefill.metric("kv_cache_usage_perc") == 0)
    assert prefill.metric("nixl_num_kv_expired_reqs_total") == expired


def test_a_request_that_decode_refuses_frees_the_blocks(prefill, decode, label):
    expired = prefill.metric("nixl_num_kv_expired_reqs_total")
    body = request(COMPLETIONS, story(label, lines=2))
    step = hand_over(prefill, COMPLETIONS, body)
    assert decode.post(COMPLETIONS, body | step | {"model": "nope"}).status_code == 404
    eventually(lambda: prefill.metric("kv_cache_usage_perc") == 0)
    assert prefill.metric("nixl_num_kv_expired_reqs_total") == expired


def test_expired_blocks_give_wrong_text_with_200(prefill, decode, label):
    body = request(COMPLETIONS, story(label, lines=6))
    right = text_of(COMPLETIONS, prefill.post(COMPLETIONS, body).json())
    expired = prefill.metric("nixl_num_kv_expired_reqs_total")
    step = hand_over(prefill, COMPLETIONS, body)
    eventually(lambda: prefill.metric("nixl_num_kv_expired_reqs_total") == expired + 1)
    assert prefill.metric("kv_cache_usage_perc") == 0
    for first in range(3000, 3000 + BLOCKS):  # overwrites every block
        prefill.post(COMPLETIONS, {"prompt": [first] * BLOCK_SIZE, "max_tokens": 1})

    late = decode.post(COMPLETIONS, body | step)

    assert late.status_code == 200
    assert text_of(COMPLETIONS, late.json()) != right
