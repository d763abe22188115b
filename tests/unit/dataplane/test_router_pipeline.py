"""Each branch of the router's stages, against scripted sidecars."""

import asyncio
import socket

import pytest
from msgspec.structs import replace

from tandem.proxy.router.app import Router
from tandem.proxy.runtime import Options
from tandem.state import Pair
from tests.support.in_process import (
    DONE,
    HOST,
    TOKEN,
    answer,
    code_of,
    counted,
    hang_up,
    never_answer,
    refuse,
    stop,
    stream,
    until,
    visits,
)

PROVEN = (Pair("prefill", "prefill", "proven"),)
RETRIES = "tandem_router_retries_total"


async def test_a_request_reaches_decode_with_its_id_its_prefill_and_the_expected_identity(net):
    prefill = await net.peer("prefill", role="prefill", kv_key="k")
    decode = await net.peer("decode", pairs=PROVEN, kv_key="k", service="uid")
    router = await net.router(prefill, decode)
    sent = {"x-request-id": "mine", "x-tandem-member": "forged", "traceparent": "t"}
    assert (await net.post(router, headers=sent)).json() == {"from": "decode"}
    headers = decode.requests[0].headers
    assert headers[b"x-prefiller-host-port"] == prefill.address.encode()
    assert (headers[b"x-request-id"], headers[b"traceparent"]) == (b"mine", b"t")
    assert headers[b"x-tandem-member"] == b"uid/decode/k"
    assert counted(router, "tandem_router_dispatches_total", prefill="chosen") == 1
    assert router.backend.inflight == 0


@pytest.mark.parametrize(
    ("failure", "reason"),
    [
        (refuse(429, "queue_full"), "full"),
        (refuse(503, "not_ready"), "unavailable"),
        (refuse(421, "wrong_member"), "unavailable"),
        (refuse(403, "unknown_prefill"), "unknown_prefill"),
        (refuse(502, "engine_failed"), "engine_fault"),
        (answer(status=500), "engine_fault"),
        (hang_up, "closed"),
    ],
)
async def test_a_failed_attempt_is_made_again_and_counted_by_its_reason(net, failure, reason):
    pods = await net.pool(2, failure)
    router = await net.router(*pods)
    assert (await net.post(router)).status_code == 200
    assert (sum(visits(pods)), counted(router, RETRIES, reason=reason)) == (2, 1)


@pytest.mark.parametrize(
    ("final", "status"),
    [
        (answer(status=400), 400),
        (answer(status=501), 501),
        (answer(status=502, headers=b"x-should-retry: false\r\n"), 502),
        (refuse(504, "request_timeout"), 504),
    ],
)
async def test_an_answer_that_another_pod_would_repeat_goes_to_the_client(net, final, status):
    pods = await net.pool(2, final)
    assert (await net.post(await net.router(*pods))).status_code == status
    assert visits(pods) == [1, 0]


async def test_a_request_that_fails_engines_meets_two_and_the_second_without_prefill(net):
    prefill = await net.peer("prefill", role="prefill")
    pods = await net.pool(3, *[answer(status=500)] * 3, pairs=PROVEN)
    assert (await net.post(await net.router(prefill, *pods))).status_code == 500
    assert visits(pods) == [1, 1, 0]
    named = [b"x-prefiller-host-port" in request.headers for pod in pods for request in pod.requests]
    assert sorted(named) == [False, True]


async def test_when_every_queue_is_full_the_client_gets_the_last_429(net):
    pods = await net.pool(2, *[refuse(429, "queue_full")] * 2)
    assert code_of(await net.post(await net.router(*pods))) == (429, "queue_full")
    assert visits(pods) == [1, 1]


async def test_attempts_end_after_five(net):
    pods = await net.pool(7, *[refuse(429, "queue_full")] * 7)
    assert (await net.post(await net.router(*pods))).status_code == 429
    assert sum(visits(pods)) == 5


async def test_a_dropped_connection_after_an_engines_fault_is_final(net):
    pods = await net.pool(3, answer(status=500), hang_up)
    assert code_of(await net.post(await net.router(*pods))) == (502, "member_failed")


async def test_a_pod_that_refuses_connections_costs_no_request(net):
    pods = await net.pool(2)
    router = await net.router(*pods, overrides={"policy": "leastLoad"})
    stop(pods[0].servers[0])
    assert [(await net.post(router)).json() for _ in range(4)] == [{"from": "decode-1"}] * 4
    assert counted(router, RETRIES, reason="unavailable")


async def test_a_request_waits_for_a_pod_and_those_beyond_max_held_are_refused(net):
    pod = await net.peer("decode", phase="starting")
    router = await net.router(pod, overrides={"wake_timeout": 600.0, "max_held": 1})
    held = asyncio.create_task(net.post(router))
    await until(lambda: router.state().held == 1)
    assert code_of(await net.post(router)) == (503, "no_engine")
    pod.state = replace(pod.state, phase="ready")
    assert (await held).status_code == 200
    assert router.state().held == 0


async def test_a_request_on_a_stalled_pod_moves_only_if_there_is_another(net):
    stalled, spare = await net.peer("stalled"), await net.peer("spare", phase="starting")
    stalled.script = [never_answer]
    router = await net.router(stalled, spare)
    pending = asyncio.create_task(net.post(router))
    await until(lambda: stalled.requests)
    stalled.state = replace(stalled.state, phase="stalled")
    await until(lambda: not router.backend.table.decode.pods)
    router.tick()
    assert stalled.servers[0].busy
    spare.state = replace(spare.state, phase="ready")
    await until(lambda: router.backend.table.decode.pods)
    router.tick()
    assert (await pending).json() == {"from": "spare"}


async def test_a_client_that_leaves_frees_its_pod(net):
    [pod] = await net.pool(1, never_answer)
    router = await net.router(pod)
    pending = asyncio.create_task(net.post(router))
    await until(lambda: pod.requests)
    pending.cancel()
    await until(lambda: not router.backend.inflight and not pod.servers[0].busy)
    assert counted(router, "tandem_router_requests_total", route="completions", status="499") == 1


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
async def test_a_stream_passes_unchanged_and_is_timed_with_either_line_ending(net, newline):
    token, done, first_arrived = TOKEN.replace(b"\n", newline), DONE.replace(b"\n", newline), asyncio.Event()

    async def rest(exchange):
        await first_arrived.wait()
        exchange.write(token * 9 + done)
        exchange.end()

    router = await net.router(*await net.pool(1, stream(token, then=rest)))
    pending = asyncio.create_task(net.post(router))
    await until(lambda: counted(router, "tandem_router_time_to_first_token_seconds_count"))
    first_arrived.set()
    assert (await pending).content == token * 10 + done
    assert counted(router, "tandem_router_inter_token_latency_seconds_count") == 9


@pytest.mark.parametrize(
    ("path", "ending", "name"),
    [
        ("/v1/completions", hang_up, b""),
        ("/v1/completions", None, b""),
        ("/v1/messages", None, b"event: error\n"),
    ],
)
async def test_a_stream_that_breaks_is_not_retried_and_ends_with_an_error_event(net, path, ending, name):
    pods = await net.pool(2, stream(TOKEN, then=ending))
    text = (await net.post(await net.router(*pods), path=path)).content
    assert text.startswith(TOKEN + name + b'data: {"error"')
    assert b"stream_broken" in text
    assert visits(pods) == [1, 0]


async def test_a_prefiller_header_is_checked_but_not_obeyed(net):
    prefill, decode = await net.peer("prefill", role="prefill"), await net.peer("decode")
    router = await net.router(prefill, decode)
    wrong = await net.post(router, headers={"x-prefiller-host-port": decode.address})
    assert code_of(wrong) == (403, "unknown_prefill")
    await net.post(router, headers={"x-prefiller-host-port": prefill.address})
    assert b"x-prefiller-host-port" not in decode.requests[0].headers


async def test_a_member_with_a_later_format_is_not_used_and_the_log_says_why(net, caplog):
    later, known = await net.peer("later", version=2), await net.peer("known", capabilities=("unheard-of",))
    router = await net.router(later, known)
    assert [pod.state.pod for pod in router.backend.table.decode.pods] == ["known"]
    assert "it has format 2, and this release reads up to 1" in caplog.text


async def test_settings_of_a_later_format_are_refused_at_the_start_and_ignored_later(net, tmp_path):
    settings = tmp_path / "settings.json"
    settings.write_text('{"maxHeld": 5}')
    router = await net.router(await net.peer("decode"), settings=settings)
    settings.write_text('{"version": 2, "maxHeld": 6}')
    router.runtime.reload()
    assert router.runtime.settings.max_held == 5
    with pytest.raises(ValueError, match=r"settings\.json: it has format 2"):
        await net.router(settings=settings)


async def test_settings_nested_too_deeply_leave_the_last_in_force(net, tmp_path):
    (file := tmp_path / "settings.json").write_text('{"maxHeld": 5}')
    router = await net.router(settings=file)
    file.write_text('{"x":' + "[" * 100_000)
    router.runtime.reload()
    assert router.runtime.settings.max_held == 5


async def test_a_router_is_not_ready_until_dns_has_answered_and_stays_ready_afterwards(net, monkeypatch):
    async def no_answer(*_, **__):
        raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")

    [pod] = await net.pool(1)
    old = await net.router(pod, host="localhost")
    new = Router(Options((HOST, 0), (("members.example", pod.port),)))
    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", no_answer)
    looking = asyncio.create_task(new.backend.members.run())
    await until(lambda: old.state().dns_error and new.state().dns_error)
    assert (
        new.state().dns_error == "members.example cannot be looked up: Temporary failure in name resolution"
    )
    await new.backend.members.refresh()
    assert (old.is_ready(), new.is_ready()) == (True, False)
    assert (await net.post(old)).status_code == 200
    looking.cancel()
