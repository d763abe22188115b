"""One engine: what it answers and what it refuses."""

import pytest

from tests.contract.engines import BLOCK_SIZE, MAX_LENGTH, MODEL
from tests.contract.protocol import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    ROUTES,
    events,
    kinds,
    request,
    story,
    text_of,
)


def test_it_describes_itself(decode):
    assert decode.http.get("/version").json() == {"version": "0.33.0"}
    health = decode.http.get("/health")
    assert (health.status_code, health.content) == (200, b"")
    [card] = decode.http.get("/v1/models").json()["data"]
    assert (card["id"], card["max_model_len"]) == (MODEL, MAX_LENGTH)
    assert decode.metric("cache_config_info", block_size=str(BLOCK_SIZE)) == 1


def test_the_least_request_needs_no_model_name(decode):
    answer = decode.post(COMPLETIONS, {"prompt": "1", "max_tokens": 1, "temperature": 0}).json()
    assert (answer["object"], answer["model"]) == ("text_completion", MODEL)
    assert answer["choices"][0]["finish_reason"] == "length"
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (1, 1)
    assert answer["kv_transfer_params"] is None


def test_a_completion_with_no_limit_has_sixteen_tokens(decode):
    answer = decode.post(COMPLETIONS, {"prompt": "1", "ignore_eos": True}).json()
    assert answer["usage"]["completion_tokens"] == 16


def test_a_prompts_tokens_get_the_same_answer_as_its_text(decode, label):
    prompt = story(label, lines=4)
    tokenized = decode.post("/tokenize", {"prompt": prompt}).json()
    assert (tokenized["count"], tokenized["max_model_len"]) == (len(tokenized["tokens"]), MAX_LENGTH)
    by_text, by_tokens = (
        decode.post(COMPLETIONS, request(COMPLETIONS, given)).json()
        for given in (prompt, tokenized["tokens"])
    )
    assert by_text["usage"]["prompt_tokens"] == tokenized["count"]
    assert text_of(COMPLETIONS, by_text) == text_of(COMPLETIONS, by_tokens)


def test_each_prompt_gets_n_choices(decode):
    body = {"prompt": ["one", "two"], "n": 2, "max_tokens": 2, "ignore_eos": True}
    answer = decode.post(COMPLETIONS, body).json()
    assert [choice["index"] for choice in answer["choices"]] == [0, 1, 2, 3]
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (2, 8)


STREAMS = {
    COMPLETIONS: ["token", "[DONE]"],
    CHAT: ["role", "token", "[DONE]"],
    RESPONSES: [
        f"response.{name}"
        for name in (
            *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
            *("output_text.done", "content_part.done", "output_item.done", "incomplete"),
        )
    ],
    MESSAGES: [
        *("message_start", "content_block_start", "content_block_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ],
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_stream_has_its_routes_events(decode, label, route):
    with decode.stream(route, request(route, story(label, lines=4), 3)) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        assert response.headers["transfer-encoding"] == "chunked"
        assert kinds(events(response.iter_lines())) == STREAMS[route]


def test_a_stream_ends_with_usage_on_request(decode, label):
    body = request(COMPLETIONS, story(label, lines=4)) | {"stream_options": {"include_usage": True}}
    with decode.stream(COMPLETIONS, body) as response:
        *tokens, usage, _ = events(response.iter_lines())
    assert tokens[-1]["choices"][0]["finish_reason"] == "length"
    assert (usage["choices"], usage["usage"]["completion_tokens"]) == ([], 4)


def test_max_completion_tokens_wins_over_max_tokens(decode):
    body = request(CHAT, "Hello", 1) | {"max_completion_tokens": 3, "ignore_eos": True}
    assert decode.post(CHAT, body).json()["usage"]["completion_tokens"] == 3


def test_a_limit_that_does_not_fit_beside_the_prompt_is_not_refused(decode):
    with decode.stream(COMPLETIONS, request(COMPLETIONS, "1", MAX_LENGTH)) as response:
        assert response.status_code == 200


def test_the_answer_carries_the_request_id(decode):
    answer = decode.post(COMPLETIONS, request(COMPLETIONS, "1", 1), headers={"X-Request-Id": "abc"})
    assert answer.json()["id"] == "cmpl-abc"


def test_whole_blocks_are_cached_for_each_salt(decode, label):
    def cached(**extra):
        answer = decode.post(COMPLETIONS, request(COMPLETIONS, story(label), 1) | extra).json()
        return answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    hits = decode.metric("prefix_cache_hits_total")
    assert [cached(), cached()] == [0, BLOCK_SIZE]
    assert [cached(cache_salt="a"), cached(cache_salt="a")] == [0, BLOCK_SIZE]
    assert decode.metric("prefix_cache_hits_total") - hits == 2 * BLOCK_SIZE


@pytest.mark.parametrize(
    ("change", "status", "param", "words"),
    [
        ({"model": "nope"}, 404, "model", "The model `nope` does not exist."),
        ({"prompt": [5] * (MAX_LENGTH + 1)}, 400, "input_tokens", f"context length is {MAX_LENGTH} tokens"),
        ({"max_tokens": MAX_LENGTH + 1}, 400, "max_tokens", "cannot be greater than max_model_len"),
        ({"min_tokens": 5}, 400, None, "min_tokens must be less than or equal to max_tokens=4"),
        ({"stream_options": {"include_usage": True}}, 400, "stream_options", "only be defined when"),
        ({"prompt": [10**6]}, 400, None, "out of vocabulary"),
        ({"stream": True, "model": "nope"}, 404, "model", "does not exist"),
    ],
    ids=["model", "too-long", "limit", "min-tokens", "stream-options", "token-id", "streamed"],
)
def test_a_bad_request_gets_an_openai_error(decode, change, status, param, words):
    response = decode.post(COMPLETIONS, request(COMPLETIONS, "1") | change)
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["param"]) == (status, status, param)
    assert words in error["message"]
    assert set(error) == {"message", "type", "param", "code"}


@pytest.mark.parametrize(("body", "media"), [("{", "application/json"), ('{"prompt":"1"}', "text/plain")])
def test_a_body_that_is_not_json_gets_400(decode, body, media):
    response = decode.http.post(COMPLETIONS, content=body, headers={"Content-Type": media})
    assert (response.status_code, response.json()["error"]["code"]) == (400, 400)


def test_messages_need_a_model_name_and_refuse_in_their_own_shape(decode):
    body = request(MESSAGES, "Hello")
    unknown = decode.post(MESSAGES, body | {"model": "nope"})
    assert (unknown.status_code, unknown.json()["type"]) == (404, "error")
    del body["model"]
    assert decode.post(MESSAGES, body).status_code == 400


def test_a_generating_engine_has_no_embeddings_route(decode):
    response = decode.post("/v1/embeddings", {"input": "1"})
    assert (response.status_code, response.json()) == (404, {"detail": "Not Found"})
