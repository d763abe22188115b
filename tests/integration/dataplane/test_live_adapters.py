"""Sidecars load adapters into a running pair, as the settings say."""

import json

import pytest

from tests.support.dataplane import events_of, http, text_of, until
from tests.support.simulator import MODEL, expected_text

LIVE = ("--engine-option", "live-adapters=true")
PROMPT = "a long enough prompt " * 40
V1, V2 = "11111111", "22222222"


def want(rig, **adapters):
    """Each is a version and a location."""
    live = [
        {"name": name, "version": version, "location": path} for name, (version, path) in adapters.items()
    ]
    rig.configure(adapters=list(adapters), liveAdapters=live)


def wait_listed(router, *expected):
    def listed():
        views = router.state()["members"]
        first = [
            [(each["version"], each.get("phase", "loaded")) for each in view["state"]["adapters"]]
            for view in views
        ]
        return all(own[: len(expected)] == list(expected) and (expected or not own) for own in first)

    until(listed, f"the adapters {expected}")


def models(router):
    return [card["id"] for card in http.get(f"{router.url}/v1/models").json()["data"]]


def assert_serves(router, version, **more):
    answer = router.post({"model": "sql", "prompt": PROMPT, "max_tokens": 6} | more)
    assert text_of(answer) == expected_text(PROMPT, 6, f"sql@{version}")
    assert version not in answer.text and '"sql"' in answer.text


@pytest.fixture
def pair(rig):
    prefill, decode, router = rig.pod("prefill", *LIVE), rig.pod("decode", *LIVE), rig.router()
    want(rig, sql=(V1, "org/sql"))
    rig.start()
    wait_listed(router, (V1, "loaded"))
    return prefill, decode, router


def test_an_adapter_is_added_changed_and_removed_through_a_pair(rig, pair):
    _, decode, router = pair
    boots = [each.state()["boot"] for each in rig.sidecars]
    assert models(router) == [MODEL, "sql"]
    assert_serves(router, V1)

    want(rig, sql=(V2, "org/sql-2"), broken=(V1, "/no/such/folder"))
    wait_listed(router, (V2, "loaded"), (V1, "failed"))
    assert_serves(router, V2, stream=True)
    assert decode.handoffs("transferred") == 2
    assert "No adapter found" in decode.state()["adapters"][1]["detail"]
    assert models(router) == [MODEL, "sql"]

    want(rig)
    wait_listed(router)
    until(lambda: len(decode.engine.requests("/v1/unload_lora_adapter")) == 2, "both versions to go")
    assert (models(router), router.post({"model": "sql", "prompt": "a"}).status_code) == ([MODEL], 404)
    assert [each.state()["boot"] for each in rig.sidecars] == boots


def test_it_outlives_a_restart_of_the_engine_and_of_the_sidecar(rig, pair):
    prefill, decode, router = pair
    boot = decode.state()["boot"]
    decode.engine.restart()
    until(lambda: decode.state()["boot"] != boot, "a new run")
    prefill.kill()
    prefill.start()
    rig.settle()
    wait_listed(router, (V1, "loaded"))

    assert_serves(router, V1)
    assert len(prefill.engine.requests("/v1/load_lora_adapter")) == 1


def test_a_stream_goes_on_with_the_version_that_it_began_with(rig):
    pods, router = [rig.pod(None, *LIVE, token_seconds=0.05) for _ in range(2)], rig.router()
    want(rig, sql=(V1, "org/sql"))
    rig.start()
    wait_listed(router, (V1, "loaded"))

    with router.stream({"model": "sql", "prompt": PROMPT, "max_tokens": 400}) as answer:
        pieces = answer.iter_text()
        text = next(pieces)
        want(rig, sql=(V2, "org/sql-2"))
        wait_listed(router, (V2, "loaded"))
        serving, other = sorted(pods, key=lambda pod: -pod.state()["inflight"])
        other.engine.set(token_seconds=0)
        serving.engine.kill()
        text += "".join(pieces)

    events = [json.loads(each) for each in events_of(text)[:-1]]
    assert "".join(each["choices"][0]["text"] for each in events) == expected_text(PROMPT, 400, f"sql@{V1}")
    assert {each["model"] for each in events} == {"sql"}
    assert router.metric("tandem_router_streams_resumed_total") == 1
