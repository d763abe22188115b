"""A request goes only to pods that have its adapter, and a live adapter's version stays out of sight."""

import pytest

from tandem.proxy.sidecar.adapter_set import OVERLAP_SECONDS, AdapterSet
from tandem.state import AdapterState, LiveAdapter, Pair
from tests.support.in_process import DONE, answer, code_of, stream

V1, V2 = "11111111", "22222222"
SETTINGS = {"model": "base", "adapters": ("sql",), "policy": "leastLoad"}


def has(*versions, phase="loaded"):
    return {"adapters": tuple(AdapterState("sql", version, phase) for version in versions)}


async def ask(net, router, model="sql", path="/v1/completions", **more):
    return await net.post(router, {"model": model, "prompt": "hello"} | more, path)


@pytest.mark.parametrize(
    ("model", "path"),
    [("sql", "/v1/completions"), ("base:sql", "/v1/completions"), ("sql", "/v1/embeddings")],
)
@pytest.mark.parametrize("in_spec", [("sql",), ()], ids=["being added", "being removed"])
async def test_in_a_rollout_only_the_pods_that_have_it_are_asked(net, model, path, in_spec):
    without, with_it = await net.peer("without", **has()), await net.peer("with", **has(""))
    router = await net.router(without, with_it, overrides=SETTINGS | {"adapters": in_spec})

    assert {(await ask(net, router, model, path)).json()["from"] for _ in range(6)} == {"with"}
    assert {(await ask(net, router, "base", path)).json()["from"] for _ in range(6)} == {"with", "without"}
    assert with_it.requests[0].json["model"] == model


async def test_pods_of_an_earlier_release_are_asked_once_each_and_no_client_gets_their_404(net):
    older = await net.pool(7)
    for pod in older[1:]:
        pod.otherwise = answer(status=404)
    router = await net.router(*older, overrides=SETTINGS)

    assert {(await ask(net, router)).status_code for _ in range(20)} == {200}
    assert max(len(pod.requests) for pod in older[1:]) == 1


async def test_if_none_of_those_has_it_the_client_gets_the_engines_404_until_one_does(net):
    [pod] = await net.pool(1, answer({"error": "unknown"}, 404))
    router = await net.router(pod, overrides=SETTINGS)

    assert (await ask(net, router)).json() == {"error": "unknown"}
    assert (await ask(net, router)).status_code == 200


@pytest.mark.parametrize("state", [has(), has(V1, phase="failed")])
async def test_an_adapter_that_no_engine_has_is_not_found_and_not_listed(net, state):
    [pod] = await net.pool(1, **state)
    pod.pages = {"/v1/models": {"data": [{"id": "base"}]}}
    router = await net.router(pod, overrides=SETTINGS | {"wake_timeout": 600.0})

    assert code_of(await ask(net, router)) == (404, "model_not_found")
    assert (await net.send(router, "GET", "/v1/models")).json()["data"] == [{"id": "base"}]


async def test_it_is_listed_by_its_own_name_whichever_pod_is_asked(net):
    without, with_it = await net.peer("without", **has()), await net.peer("with", **has(V2, V1))
    without.pages = {"/v1/models": {"data": [{"id": "base"}]}}
    cards = [{"id": f"sql@{version}", "parent": "base"} for version in (V1, V2)]
    with_it.pages = {"/v1/models": {"data": [{"id": "base"}, *cards]}}
    router = await net.router(without, with_it, overrides=SETTINGS)

    for _ in range(10):
        listed = (await net.send(router, "GET", "/v1/models")).json()["data"]
        assert listed == [{"id": "base"}, {"id": "sql", "parent": "base"}]


async def test_prefill_is_used_only_if_it_has_the_version_that_decode_is_asked_for(net):
    states = {"both": has(V2, V1), "earlier": has(V1), "none": has()}
    prefills = [await net.peer(name, role="prefill", **state) for name, state in states.items()]
    pairs = tuple(Pair(name, name, "proven") for name in states)
    decode = await net.peer("decode", pairs=pairs, **has(V2, V1))
    router = await net.router(decode, *prefills, overrides=SETTINGS)

    for _ in range(6):
        await ask(net, router)

    sent = {(each.json["model"], each.headers[b"x-prefiller-host-port"].decode()) for each in decode.requests}
    assert sent == {(f"sql@{V2}", prefills[0].address)}


async def test_a_retry_names_the_version_of_its_own_pod(net):
    live, started = await net.peer("live", **has(V1)), await net.peer("started", **has(""))
    live.otherwise = started.otherwise = answer(status=500)
    await ask(net, await net.router(live, started, overrides=SETTINGS))

    assert [pod.requests[0].json["model"] for pod in (live, started)] == [f"sql@{V1}", "sql"]


async def test_the_version_is_in_no_answer_wherever_a_stream_is_cut(net):
    event = b'data: {"model":"sql@%b","choices":[{"text":"a@1"}]}\n\n' % V1.encode()
    cuts = range(18, 32)
    script = [answer({"model": f"sql@{V1}"}), *(stream(event[:cut], event[cut:], DONE) for cut in cuts)]
    router = await net.router(*await net.pool(1, *script, **has(V1)), overrides=SETTINGS)

    assert (await ask(net, router)).json() == {"model": "sql"}
    for _ in cuts:
        assert (await ask(net, router, stream=True)).content == event.replace(f"@{V1}".encode(), b"") + DONE


# In the sidecar.

OLD, NEW, OTHER = LiveAdapter("sql", V1, "/a"), LiveAdapter("sql", V2, "/b"), LiveAdapter("chat", V1, "/c")


def with_loaded(*adapters):
    found = AdapterSet()
    for each in adapters:
        found.loaded(each)
    return found


def test_the_earlier_version_serves_until_the_new_one_does_and_goes_a_while_after():
    adapters = with_loaded(OLD)
    assert adapters.report([NEW]) == (AdapterState("sql", V2, "loading"), AdapterState("sql", V1))
    assert (adapters.to_load([NEW], 0), adapters.to_unload([NEW], 1000)) == (NEW, None)

    adapters.loaded(NEW)

    assert adapters.report([NEW]) == has(V2, V1)["adapters"]
    assert [adapters.to_unload([NEW], 1000 + wait) for wait in (0, OVERLAP_SECONDS)] == [
        None,
        AdapterState("sql", V1),
    ]


def test_a_revert_gives_the_later_version_the_same_time():
    adapters = with_loaded(OLD, NEW)
    adapters.to_unload([NEW], 0)

    assert adapters.to_unload([OLD], OVERLAP_SECONDS) is None
    assert adapters.report([OLD]) == has(V1, V2)["adapters"]


def test_a_failure_is_tried_ever_less_often_and_holds_up_no_other():
    adapters, tries = AdapterSet(), []
    for now in range(2000):
        if adapter := adapters.to_load([OLD, OTHER], now):
            tries.append((adapter.name, now))
            adapters.failed(OLD, "bad", now, is_harmful=False) if adapter == OLD else adapters.loaded(adapter)

    assert tries == [("sql", 0), ("chat", 1), *(("sql", now) for now in (15, 45, 105, 225, 465, 945, 1845))]


def test_an_adapter_that_ends_its_engine_twice_is_not_tried_again():
    adapters, tries = AdapterSet(), 0
    for now in range(0, 100_000, 100):
        if adapters.to_load([OLD], now):
            tries += 1
            adapters.failed(OLD, "ended", now, is_harmful=True)
            adapters.begin_run(())

    assert (tries, adapters.to_load([NEW], 100_000)) == (2, NEW)
