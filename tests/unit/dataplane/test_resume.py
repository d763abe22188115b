"""A stream that loses its pod, through a router and two sidecars."""

import asyncio
import itertools
import random
from dataclasses import dataclass

import pytest
from msgspec.structs import replace

from tandem.engines.resuming import Obstacle
from tandem.engines.route import Route
from tandem.proxy import frames
from tandem.proxy.pod import Pod
from tandem.proxy.relay.bodies import BodyBudget
from tandem.proxy.relay.errors import HttpError
from tandem.proxy.relay.exchange import Exchange
from tandem.proxy.relay.limits import Limits
from tandem.proxy.request import Request
from tandem.proxy.router import resume_rules
from tandem.proxy.router.journal import Journal, JournalMemory
from tandem.proxy.router.usage_stream import UsageEvents
from tandem.proxy.sidecar.resume import notes
from tandem.state import Capability, MemberState
from tests.support.in_process import answer, counted, never_answer, stop, stream, until
from tests.support.reciter import Reciter, event, seen

CHAT = "/v1/chat/completions"
ASK = {
    "messages": [{"role": "user", "content": "Hi"}],
    "stream": True,
    "stream_options": {"include_usage": True},
}
PROSE = ("A", " tandem", " has", " two", " seats", ".")
CASES = {
    "prose": (PROSE, {}),
    "a limit": (PROSE, {"max_tokens": 4}),
    "split characters": (("A ", b"\xf0\x9f", b"\xa6", b"\x8a", b" \xe7", b"\x8c\xab", " and", "\n"), {}),
    "a stop string": (("1", ", 2", ", 3", ",", " 4", ",", " 5", ", 6", ", 7"), {"stop": [", 4, 5", "never"]}),
    "a stop string that never comes": (PROSE, {"stop": ["seat belt"]}),
    "a tool call": (("Let", " me", " see", ".<", "call", ">", '{"a"', ": 1}"), {"tools": [{}]}),
    "ids that the client asked for": (PROSE, {"return_token_ids": True}),
}


@dataclass
class Service:
    net: object
    engine: Reciter
    router: object
    sidecars: list

    async def ask(self, **more):
        return seen((await self.net.post(self.router, ASK | more, CHAT)).text)

    def resumed(self, cause):
        return counted(self.router, "tandem_router_streams_resumed_total", cause=cause)

    def not_resumed(self, cause):
        return counted(self.router, "tandem_router_streams_not_resumed_total", cause=cause)

    async def serving(self, **more):
        """A request whose engine falls silent after two tokens, and the sidecar that has it."""
        self.engine.cut_after(2, then=never_answer)
        asked = asyncio.ensure_future(self.ask(**more))
        await until(lambda: counted(self.router, "tandem_router_time_to_first_token_seconds_count"))
        return asked, next(each for each in self.sidecars if each.admission.inflight)

    def configure(self, **settings):
        self.router.runtime.settings = replace(self.router.runtime.settings, **settings)


async def start(net, tokens=PROSE, keys=("k", "k")):
    engine = Reciter(*tokens)
    return Service(net, engine, *await net.service(engine, keys))


def uncut(service, **more):
    return seen(b"".join(service.engine.events(ASK | more)).decode())


@pytest.mark.parametrize("case", CASES)
async def test_an_uncut_stream_is_what_the_engine_would_have_sent(net, case):
    tokens, more = CASES[case]
    service = await start(net, tokens)
    got = await net.post(service.router, ASK | more, CHAT)
    assert got.content == b"".join(service.engine.events(ASK | more))
    assert service.engine.asked[0]["return_token_ids"] and "x-tandem-record" not in got.headers


@pytest.mark.parametrize("case", CASES)
async def test_a_stream_that_is_cut_anywhere_gives_the_uncut_answer(net, case):
    tokens, more = CASES[case]
    service = await start(net, tokens)
    events = service.engine.events(ASK | more | {"return_token_ids": True})
    ends = [len(b"".join(events[:count])) for count in range(2, len(events))]
    inside = random.Random(case).sample(range(ends[0], ends[-1]), 10)
    for size in (*ends, *inside):
        service.engine.asked.clear()
        service.engine.cut(size)
        assert await service.ask(**more) == uncut(service, **more), size
    assert service.resumed("engine_failed") == len(ends) + len(inside)
    await until(lambda: not service.router.backend.inflight)
    assert service.router.server.bodies.used == counted(service.router, "tandem_router_journal_bytes") == 0


@pytest.mark.parametrize("more", [{}, {"n": 2}], ids=["recorded", "only passed on"])
async def test_a_stream_whose_end_comes_after_its_last_event_is_whole(net, more):
    service = await start(net)

    async def end_later(exchange):
        await until(lambda: counted(service.router, "tandem_router_time_to_first_token_seconds_count"))
        exchange.end()

    service.engine.cut(None, then=end_later)
    assert await service.ask(**more) == uncut(service, **more)


async def test_an_engines_own_error_event_does_not_reach_the_client(net):
    service = await start(net)
    service.engine.cut_after(2, then=stream(event({"error": {"message": "EngineDeadError", "code": 500}})))
    assert await service.ask() == uncut(service)


async def test_a_request_that_kills_engines_meets_two(net):
    service = await start(net, keys="kkk")
    for _ in range(3):
        service.engine.cut_after(2)
    got = await service.ask()
    assert (got["text"], got["errors"]) == ("A tandem has two", ["stream_broken"])
    assert (len(service.engine.asked), service.not_resumed("second_engine")) == (2, 1)


async def test_a_continuation_that_has_broken_a_prefill_engine_is_not_tried_again(net):
    note = frames.frame(event({"choices": [{"index": 0, "delta": {"content": "A"}}]}), b'["A"]')

    async def record_and_die(exchange):
        exchange.begin(200, b"content-type: text/event-stream\r\nx-tandem-record: 1\r\n", note)
        exchange.transport.close()

    final = answer(status=502, headers=b"x-should-retry: false\r\n")
    pods = await net.pool(3, record_and_die, final, capabilities=(Capability.RESUME,))
    router = await net.router(*pods)
    assert '"stream_broken"' in (await net.post(router, ASK, CHAT)).text
    assert sum(len(pod.requests) for pod in pods) == 2
    assert counted(router, "tandem_router_streams_not_resumed_total", cause="second_engine") == 1


async def test_hand_overs_are_not_counted_as_failures(net):
    words = [f" {number}" for number in range(20)]
    service = await start(net, words, keys="k" * 8)

    async def drain(_):
        sidecar = next(each for each in service.sidecars if each.admission.inflight and each.is_ready())
        await until(lambda: counted(sidecar, "tandem_sidecar_time_to_first_token_seconds_count"))
        await until(lambda: service.resumed("handed_over") == len(service.engine.asked) - 1)
        sidecar.admission.draining_since = 0.0
        sidecar.server.interrupt(HttpError(503, "shutting_down", "The server is shutting down."))
        await never_answer(_)

    for _ in range(7):
        service.engine.cut_after(2, then=drain)
    assert await service.ask() == uncut(service)
    assert service.resumed("handed_over") == 7


async def test_the_tokens_of_a_stream_that_was_handed_over_to_nobody_are_counted(net):
    service = await start(net, keys="ab")
    asked, sidecar = await service.serving()

    sidecar.admission.draining_since = 0.0
    sidecar.server.interrupt(HttpError(503, "shutting_down", "The server is shutting down."))

    assert (await asked)["errors"]
    await until(lambda: counted(service.router, "tandem_router_requests_total"))
    assert counted(service.router, "tandem_router_tokens_total", kind="completion") > 0


async def test_a_stream_outlives_its_sidecar(net):
    service = await start(net)
    asked, sidecar = await service.serving()
    stop(sidecar.server)
    assert await asked == uncut(service)
    assert service.resumed("pod_lost") == 1


async def test_a_stream_leaves_a_pod_whose_node_is_going(net):
    service = await start(net)
    asked, sidecar = await service.serving()
    service.configure(leaving=(sidecar.runtime.options.pod,))
    service.router.tick()
    assert await asked == uncut(service)
    assert service.resumed("handed_over") == 1
    assert [pod.state.pod for pod in service.router.backend.table.decode.pods] != [
        sidecar.runtime.options.pod
    ]


async def test_a_stream_stays_on_a_node_that_is_going_if_no_other_pod_could_take_it(net):
    service = await start(net, keys="ab")
    asked, sidecar = await service.serving()
    service.configure(leaving=(sidecar.runtime.options.pod,))
    service.router.tick()
    assert [call.failure for each in service.router.backend.decode_members() for call in each.pool.calls] == [
        None
    ]
    asked.cancel()


async def test_a_stream_waits_for_its_only_engine_to_restart(net):
    service = await start(net, keys="k")
    (sidecar,) = service.sidecars
    service.engine.cut_after(2)
    asked = asyncio.ensure_future(service.ask())
    await until(lambda: service.router.backend.held)
    assert len(service.engine.asked) == 1
    sidecar.engine.health.boot = "restarted"
    assert await asked == uncut(service)


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"n": 2}, "several_choices"),
        ({"response_format": {"type": "json_object"}}, "grammar"),
        ({"structured_outputs": {"regex": "a+"}}, "grammar"),
        ({"tool_choice": "required"}, "grammar"),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "grammar"),
        ({"echo": True}, "unsupported"),
        ({"include_reasoning": False}, "unsupported"),
    ],
)
async def test_what_could_go_on_wrongly_ends_with_an_error(net, more, cause):
    service = await start(net)
    service.engine.cut_after(2)
    got = await service.ask(**more)
    assert (got["text"], got["errors"], got["done"]) == ("A tandem", ["stream_broken"], 0)
    assert service.engine.asked == [ASK | more]
    assert service.not_resumed(cause) == 1


async def test_an_engine_that_ignores_the_ids_gives_the_client_no_second_beginning(net):
    service = await start(net)
    service.engine.takes_ids = False
    service.engine.cut_after(2)
    got = await service.ask()
    assert (got["text"], got["errors"]) == ("A tandem", ["stream_broken"])
    assert service.not_resumed("check_failed") == 1


async def test_a_stream_does_not_go_on_with_other_weights(net):
    service = await start(net, keys="ab")
    asked, sidecar = await service.serving()
    stop(sidecar.server)
    sidecar.admission.draining_since = 0.0
    assert (await asked)["errors"] == ["stream_broken"]
    assert (len(service.engine.asked), service.not_resumed("other_kv_key")) == (1, 1)


async def test_penalties_that_were_earned_go_on_as_a_bias_that_no_runner_refuses(net):
    service = await start(net, [f" {number}" for number in range(1200)])
    service.engine.cut_after(1100)
    await service.ask(frequency_penalty=0.5, logit_bias={"0": 2, "5000": 1})
    bias = service.engine.asked[1]["logit_bias"]
    assert (bias["0"], bias["1"], bias["5000"]) == (1.5, -0.5, 1) and 1000 < len(bias) <= 1024


async def test_with_resuming_off_the_engine_gets_the_request_as_it_came(net):
    service = await start(net)
    service.configure(resume=False)
    service.engine.cut_after(2)
    forged = {"x-tandem-record": "1", "x-tandem-resume": "5 0"}
    assert seen((await net.post(service.router, ASK, CHAT, forged)).text)["errors"] == ["stream_broken"]
    assert service.engine.asked == [ASK]


async def test_a_sidecar_of_the_first_release_is_not_asked(net):
    pod = await net.peer("decode")
    await net.post(await net.router(pod), ASK, CHAT)
    assert b"x-tandem-record" not in pod.requests[0].headers


async def test_beyond_the_budget_a_stream_is_served_and_not_resumed(net):
    service = await start(net)
    limits = service.router.server.limits
    limits.buffered_bytes, limits.body_bytes = 1 << 20, 1 << 19
    large = {"user": "x" * 300_000}
    assert await service.ask(**large) == uncut(service)
    service.engine.cut_after(2)
    assert (await service.ask(**large))["errors"] == ["stream_broken"]
    assert service.not_resumed("memory") == 1


async def test_what_is_kept_counts_against_the_budget_until_the_client_leaves(net):
    service = await start(net)
    asked, _ = await service.serving(user="x" * 100_000)
    assert (
        service.router.server.bodies.used == counted(service.router, "tandem_router_journal_bytes") > 100_000
    )
    asked.cancel()
    await until(lambda: not service.router.backend.inflight)
    assert service.router.server.bodies.used == counted(service.router, "tandem_router_journal_bytes") == 0


def test_frames_that_come_in_any_pieces_give_the_events_and_notes_of_the_whole_ones():
    whole = [frames.frame(event({"n": number}), b'["%d"]' % number) for number in range(3)]
    sent, chance = b"".join(whole), random.Random(1)
    for size in range(len(sent) + 1):
        request = Request(b"id", Route("chat"), CHAT.encode(), {}, 0.0)
        journal = Journal(
            request,
            Exchange(None, BodyBudget(Limits())),
            JournalMemory(),
            "k",
            UsageEvents(request.usage, hides=False),
        )
        edges = sorted({0, size, *chance.choices(range(size + 1), k=chance.randrange(4))})
        passed = b"".join(journal.rewrite(sent[a:b], is_last=False) for a, b in itertools.pairwise(edges))
        count = sent[:size].count(frames.END)
        assert passed == b"".join(event({"n": number}) for number in range(count))
        assert notes.read(bytes(journal.notes))[0].text == "012"[:count]


def pod(kv_key="k", phase="ready", capabilities=(Capability.RESUME,)):
    made = Pod(f"{kv_key}-{phase}")
    made.reachable, made.state = True, MemberState(kv_key=kv_key, phase=phase, capabilities=capabilities)
    return made


@pytest.mark.parametrize(
    ("pods", "waited", "obstacle"),
    [
        ([], 0, ""),
        ([pod(phase="starting")], 299, ""),
        ([pod(phase="starting")], 300, Obstacle.NO_POD),
        ([pod(phase="stalled"), pod("other")], 0, ""),
        ([pod(phase="draining"), pod("other")], 0, Obstacle.OTHER_WEIGHTS),
        ([pod(phase="draining"), pod(capabilities=())], 0, Obstacle.NO_POD),
    ],
)
def test_a_stream_waits_only_for_a_pod_that_may_come(pods, waited, obstacle):
    assert resume_rules.obstacle_to_waiting(pods, "k", waited) == obstacle
