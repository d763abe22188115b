"""Reading a request's tokens, and keeping the usage from a client that did not ask."""

import json

import pytest

from tandem.proxy.router.usage_stream import UsageEvents, UsageTail, ask_for_usage
from tandem.proxy.spending import Spending
from tandem.proxy.usage import Usage
from tests.support.in_process import DONE, TOKEN, answer, counted, never_answer, stream, until

FINISH = b'data: {"choices":[{"text":"","finish_reason":"stop"}]}\n\n'
USAGE = (
    b'data: {"choices":[],"usage":{"prompt_tokens":9,"completion_tokens":2},"system_fingerprint":"v1"}\n\n'
)


def counts(usage):
    return usage.prompt, usage.cached, usage.completion


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        (
            {
                "usage": {
                    "prompt_tokens": 9,
                    "completion_tokens": 2,
                    "prompt_tokens_details": {"cached_tokens": 4},
                }
            },
            (9, 4, 2),
        ),
        ({"usage": {"prompt_tokens": 9, "prompt_tokens_details": None}}, (9, 0, 0)),
        ({"usage": {"total_tokens": 9}}, (9, 0, 0)),
        ({"usage": {"input_tokens": 5, "cache_read_input_tokens": 4, "output_tokens": 2}}, (9, 4, 2)),
        (
            {
                "response": {
                    "usage": {
                        "input_tokens": 9,
                        "input_tokens_details": {"cached_tokens": 4},
                        "output_tokens": 2,
                    }
                }
            },
            (9, 4, 2),
        ),
        ({"message": {"usage": {"input_tokens": 9, "output_tokens": 0}}}, (9, 0, -1)),
        ({"timings": {"cache_n": 4, "prompt_n": 5, "predicted_n": 2}}, (9, 4, 2)),
        ({"usage": {"prompt_tokens": -5, "completion_tokens": 10**30}}, (0, 0, 1 << 31)),
        ({"usage": None, "tools": [{"usage": {"prompt_tokens": 0}}]}, (-1, 0, -1)),
        ({"usage": "lots"}, (-1, 0, -1)),
    ],
)
def test_each_engines_way_of_saying_it_is_read(said, expected):
    usage = Usage()
    usage.read(json.dumps(said).encode())
    assert counts(usage) == expected


@pytest.mark.parametrize(
    ("options", "asked"),
    [
        (None, {"include_usage": True}),
        ({"include_usage": False, "continuous_usage_stats": True, "x": 1}, {"include_usage": True, "x": 1}),
        ({"include_usage": True}, None),
        ("nonsense", None),
    ],
)
def test_usage_is_asked_for_unless_the_client_has(options, asked):
    edited = ask_for_usage(bytearray(json.dumps({"a": 1, "stream_options": options}).encode()), True)
    assert (edited and json.loads(edited)) == (asked and {"a": 1, "stream_options": asked})


def test_the_usage_is_hidden_wherever_the_stream_is_cut_and_the_fingerprint_is_kept():
    whole = TOKEN + FINISH + USAGE + DONE
    for cut in range(1, len(whole)):
        events = UsageEvents(usage := Usage(), hides=True)
        passed = events.rewrite(whole[:cut], is_last=False) + events.rewrite(whole[cut:], is_last=True)
        assert passed == TOKEN + FINISH.replace(b"]}", b'],"system_fingerprint":"v1"}') + DONE
        assert counts(usage) == (9, 0, 2)


def test_an_answer_that_is_too_large_to_hold_is_read_at_its_end():
    tail, body = UsageTail(usage := Usage()), b'{"data":[%b0],"usage":{"prompt_tokens":9}}' % (b"0," * 9000)
    assert tail.rewrite(body[:-9], is_last=False) + tail.rewrite(body[-9:], is_last=True) == body
    assert usage.prompt == 9


def tokens(router):
    kinds = ("prompt", "completion")
    return [counted(router, "tandem_router_tokens_total", kind=kind, tenant="default") for kind in kinds]


async def test_a_retried_stream_is_counted_once_and_its_client_sees_no_usage(net):
    pods = await net.pool(2, answer(status=500), stream(TOKEN, FINISH, USAGE, DONE), engine="vllm")
    router = await net.router(*pods)
    response = await net.send(router, "POST", "/v1/completions", content=b'{"prompt":"a","stream":true}\r\n')
    assert (response.status_code, "usage" in response.text, tokens(router)) == (200, False, [9, 2])
    assert [pod.requests[0].json["stream_options"] for pod in pods] == [{"include_usage": True}] * 2


async def test_a_cancelled_stream_is_counted_by_estimate_and_a_refused_request_is_not(net):
    (pod,) = await net.pool(1, answer(status=400), stream(TOKEN, TOKEN, TOKEN, then=never_answer))
    router, body = await net.router(pod), {"prompt": "x" * 398, "stream": True}
    assert ((await net.post(router, body)).status_code, tokens(router)) == (400, [0, 0])
    url = f"http://127.0.0.1:{router.runtime.options.listen[1]}/v1/completions"
    async with net.client.stream("POST", url, json=body):
        await until(lambda: counted(router, "tandem_router_inter_token_latency_seconds_count") == 2)
    await until(lambda: tokens(router) == [100, 3])


def test_spending_is_the_last_minutes_and_learns_what_requests_take():
    spending = Spending()
    spending.begin(100)
    assert (spending.requests, spending.tokens(0)) == (1, 100)
    spending.end(100, 300, 10, is_whole=True)
    spending.begin(100)
    assert (spending.tokens(69), spending.seconds_to_relief(69), spending.tokens(70)) == (600, 1, 300)
