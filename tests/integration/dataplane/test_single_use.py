"""Transfer parameters are good for one call, also when its connection closes with no answer."""

import json

import pytest

from tests.support.dataplane import until
from tests.support.gpu_engines import sglang
from tests.support.raw_http import hanging_up_once

PROMPT = "marked: " + "the quick brown fox jumps over the lazy dog " * 12


def sent(front, field):
    return [json.loads(request.body).get(field) for request in front.requests if b"marked" in request.body]


def ask_until_hung_up(router, front):
    """A request gets a new connection if a reading of the engine's metrics holds the only other."""

    def ask():
        front.requests.clear()
        router.complete(PROMPT, 8)
        return front.has_hung_up

    until(ask)


def test_decode_computes_the_prompt_itself_rather_than_pull_freed_blocks(rig):
    _, decode, router = rig.pod("prefill"), rig.pod("decode"), rig.router()
    front = hanging_up_once(rig, decode, b"marked")
    rig.start()
    ask_until_hung_up(router, front)
    assert [bool(parameters) for parameters in sent(front, "kv_transfer_params")] == [True, False]
    assert decode.handoffs("connection_lost") == 1
    assert list(decode.verdicts().values()) == ["proven"]


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_concurrent_handoff_is_repeated_in_a_new_bootstrap_room(rig, role):
    pods = {each: sglang(rig, each) for each in ("prefill", "decode")}
    router = rig.router()
    front = hanging_up_once(rig, pods[role], b"marked")
    rig.start()
    ask_until_hung_up(router, front)
    rooms = sent(front, "bootstrap_room")
    assert len(rooms) == len(set(rooms))
    assert not router.metric("tandem_router_retries_total")
