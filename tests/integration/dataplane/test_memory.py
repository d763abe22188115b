"""However a request ends, its body is freed at once: the collector runs too seldom to be counted on."""

import json
import sys

import pytest

from bench.rig import megabytes
from tests.support.dataplane import Rig, until
from tests.support.raw_http import EVENTS, Client, ScriptedEngine, chunk, post, whole

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")

SIZE, TIMES = 4 << 20, 25
TOKEN = chunk(b'data: {"choices":[{"text":"a"}]}\n\n')
END = chunk(b"data: [DONE]\n\n") + chunk(b"")
BODY = json.dumps({"prompt": "a", "max_tokens": 1, "user": "x" * SIZE}).encode()


def growth(parts, ask):
    """The most that any of the processes grows by, as a share of the bytes sent."""

    def resident():
        until(lambda: not any(part.state()["inflight"] for part in parts))
        return [megabytes(part.process.pid) * 1e6 for part in parts]

    for _ in range(3):
        ask()
    before = resident()
    for _ in range(TIMES):
        ask()
    return max(now - then for now, then in zip(resident(), before, strict=True)) / (SIZE * TIMES)


def status_of(part, body=BODY):
    with Client(part.host, part.port) as client:
        return client.send(post(body, b"content-type: application/json\r\n")).read().status


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("memory")) as rig, ScriptedEngine() as engine:
        rig.configure(stallTimeout=600)
        parts = rig.router(), rig.sidecar(engine.address)
        rig.start()
        yield parts, engine


@pytest.mark.parametrize(
    ("body", "answer", "hang_up", "status"),
    [
        pytest.param(BODY, whole(b"{}"), False, 200, id="answered"),
        pytest.param(BODY, EVENTS + TOKEN + END, False, 200, id="streamed"),
        pytest.param(BODY, EVENTS + TOKEN, True, 200, id="broken"),
        pytest.param(BODY, whole(b"{}", b"500 Oops"), False, 500, id="failed"),
        pytest.param(BODY, b"", True, 502, id="unanswered"),
        pytest.param(BODY[:-1], b"", False, 400, id="malformed"),
    ],
)
def test_a_request_leaves_nothing_behind(service, body, answer, hang_up, status):
    parts, engine = service
    engine.script = lambda _, connection: connection.sendall(answer) or hang_up

    def ask():
        assert status_of(parts[0], body) == status
        engine.requests.clear()

    assert growth(parts, ask) < 0.4


def test_nor_does_a_client_that_leaves(service):
    parts, engine = service
    engine.script = lambda *_: False

    def ask():
        engine.requests.clear()
        with Client(parts[0].host, parts[0].port) as client:
            client.send(post(BODY))
            until(lambda: engine.requests)

    assert growth(parts, ask) < 0.4


@pytest.mark.parametrize(
    ("model", "status", "outcome"), [("simulated", 200, "transferred"), ("unknown", 404, "rejected")]
)
def test_nor_does_a_handoff(rig, model, status, outcome):
    prefill, decode, router = rig.pod("prefill"), rig.pod("decode"), rig.router()
    rig.start()
    body = json.dumps(json.loads(BODY) | {"model": model}).encode()

    def ask():
        assert status_of(router, body) == status

    assert growth((router, decode, prefill), ask) < 0.4
    assert decode.handoffs(outcome) > TIMES
