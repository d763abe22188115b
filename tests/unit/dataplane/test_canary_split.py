"""How routers split traffic between a canary and the stable side."""

import random

import pytest
from msgspec.structs import replace

from tandem.state import Canary, Pair
from tests.support.in_process import DONE, TOKEN, answer, counted, hang_up, refuse, stream

PATH = "/v1/chat/completions"


def split(percent, attempt="a", **revisions):
    return {"canary": Canary(attempt, percent, revisions or {"decode": "new"})}


def chat(topic, turns=1):
    messages = [
        {"role": "system", "content": "Be brief. " * 50},
        {"role": "user", "content": f"About {topic}"},
    ]
    for turn in range(1, turns):
        messages += [{"role": "assistant", "content": f"Answer {turn}"}, {"role": "user", "content": "More"}]
    return {"messages": messages}


async def pods(net, stable=1, canary=1):
    old = [await net.peer(f"old-{n}", revision="old") for n in range(stable)]
    return old, [await net.peer(f"new-{n}", revision="new") for n in range(canary)]


async def on_canary(net, router, body):
    return (await net.post(router, body, PATH)).json()["from"].startswith("new")


def configure(router, **settings):
    router.runtime.settings = replace(router.runtime.settings, **settings)


@pytest.mark.parametrize(("percent", "stable", "canary"), [(10, 1, 3), (50, 5, 1)])
async def test_the_share_is_within_two_points_whatever_the_replicas(net, percent, stable, canary):
    old, new = await pods(net, stable, canary)
    routers = [await net.router(*old, *new, overrides=split(percent)) for _ in range(2)]

    taken = [await on_canary(net, random.choice(routers), chat(random.random())) for _ in range(2000)]

    assert abs(sum(taken) / 20 - percent) <= 2


async def test_topics_that_all_hash_to_one_side_do_not_keep_the_canary_from_its_share(net):
    old, new = await pods(net)
    probe = await net.router(*old, *new, overrides=split(50))
    topics = [topic for topic in range(200) if not await on_canary(net, probe, chat(topic))]
    router = await net.router(*old, *new, overrides=split(50))

    first = [await on_canary(net, router, chat(topic)) for topic in topics]

    assert sum(first) >= len(topics) / 2 - 17
    assert [await on_canary(net, router, chat(topic, 2)) for topic in topics] == first


async def test_a_conversation_stays_on_its_side_through_a_router_that_has_never_seen_it(net):
    old, new = await pods(net, 2, 2)
    sides = []
    for turns in (1, 2, 30):
        router = await net.router(*old, *new, overrides=split(50))
        sides.append([await on_canary(net, router, chat(topic, turns)) for topic in range(30)])

    assert sides[0] == sides[1] == sides[2] and 0 < sum(sides[0]) < 30


async def test_a_conversation_from_before_the_canary_stays_where_it_is(net):
    old, new = await pods(net)
    router = await net.router(*old, *new, overrides=split(0))
    assert not any([await on_canary(net, router, chat(topic)) for topic in range(20)])

    configure(router, **split(99))

    assert not any([await on_canary(net, router, chat(topic, 2)) for topic in range(20)])
    assert any([await on_canary(net, router, chat(topic)) for topic in range(20, 25)])


@pytest.mark.parametrize(
    ("failure", "is_error"),
    [
        (answer(status=500), True),
        (answer(status=500, headers=b"x-should-retry: false\r\n"), True),
        (answer(status=400), True),
        (answer(status=404), True),
        (hang_up, True),
        (refuse(429, "queue_full"), False),
        (refuse(503, "not_ready"), False),
    ],
)
async def test_what_the_canary_fails_the_stable_side_answers(net, failure, is_error):
    old, new = await pods(net, 1, 3)
    for pod in new:
        pod.otherwise = failure
    router = await net.router(*old, *new, overrides=split(99))

    assert not await on_canary(net, router, chat(1))

    traffic = router.state().canary
    assert (traffic.canary.requests, traffic.canary.errors, traffic.stable.requests) == (
        is_error,
        is_error,
        0,
    )
    assert counted(router, "tandem_router_canary_requests_total", side="canary", outcome="error") == is_error


async def test_a_clients_mistake_is_no_error_of_the_canarys(net):
    old, new = await pods(net)
    old[0].otherwise = new[0].otherwise = answer(status=400)
    router = await net.router(*old, *new, overrides=split(99))

    assert (await net.post(router, chat(1), PATH)).status_code == 400
    assert (router.state().canary.canary.requests, router.state().canary.canary.errors) == (1, 0)


async def test_a_full_stable_side_does_not_spill_into_the_canary(net):
    old, new = await pods(net)
    old[0].otherwise = refuse(429, "queue_full")
    router = await net.router(*old, *new, overrides=split(1))

    assert ((await net.post(router, chat(1), PATH)).status_code, new[0].requests) == (429, [])


@pytest.mark.parametrize(("down", "percent"), [("old", 1), ("new", 99)])
async def test_a_side_that_has_no_pod_leaves_all_to_the_other(net, down, percent):
    peers = [
        await net.peer(name, revision=name, phase="starting" if name == down else "ready")
        for name in ("old", "new")
    ]
    router = await net.router(*peers, overrides=split(percent))

    assert [await on_canary(net, router, chat(topic)) for topic in range(5)] == [down == "old"] * 5


@pytest.mark.parametrize("changed", [("prefill",), ("prefill", "decode")])
async def test_a_request_stays_on_its_side_in_both_pools(net, changed):
    prefills = [await net.peer(f"p-{name}", role="prefill", revision=name) for name in ("old", "new")]
    pairs = tuple(Pair(each.state.pod, each.state.boot, "proven") for each in prefills)
    decodes = [await net.peer(name, revision=name, pairs=pairs) for name in ("old", "new")[: len(changed)]]
    settings = split(50, **dict.fromkeys(changed, "new")) | {"always_hand_off": True}
    router = await net.router(*prefills, *decodes, overrides=settings)

    for topic in range(40):
        await net.post(router, chat(topic), PATH)

    named = [{each.headers[b"x-prefiller-host-port"].decode() for each in pod.requests} for pod in decodes]
    addresses = [each.address for each in prefills]
    assert named == ([{each} for each in addresses] if len(changed) == 2 else [set(addresses)])


async def test_each_sides_latency_is_reported_until_the_attempt_changes(net):
    old, new = await pods(net)
    new[0].otherwise = stream(TOKEN, TOKEN, TOKEN, DONE)
    router = await net.router(*old, *new, overrides=split(99))
    await net.post(router, chat(1) | {"stream": True}, PATH)

    assert router.state().canary.canary.first_token.count == 1
    assert counted(router, "tandem_router_canary_latency_seconds", side="canary", measure="first_token") > 0

    configure(router, **split(99, "b"))
    assert router.state().canary.canary.requests == 0
