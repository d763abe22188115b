"""Status from pods and routers. There is no node here, so the tests write pods' status."""

import contextlib
import http.server
import itertools
import random
import socket
import threading

import msgspec
import pytest

from sandbox.process import wait_until
from tandem.state import ADMIN_PORT, MemberState, MemberView, Pair, RouterState
from tests.support.status import event_reasons, wait_event, wait_reason


class RouterStandIn(http.server.ThreadingHTTPServer):
    """Answers /state with a healthy pair whose load is different each time."""

    def __init__(self, address, uid, prefill, decode):
        super().__init__((address, ADMIN_PORT), Handler)
        self.uid, self.prefill, self.decode = uid, prefill, decode
        self.polls = 0
        self.answering = threading.Event()
        self.answering.set()
        self.counter = itertools.count()

    def state(self):
        n = next(self.counter)
        load = {"phase": "ready", "inflight": n, "running": n, "waiting": n, "kv_usage": n / 1000}
        pair = Pair(self.prefill, "p", "proven", tokens=64, bytes=3_000_000, seconds=0.01 + n % 5 / 1000)
        members = (
            MemberState(pod=self.prefill, role="prefill", boot="p", **load),
            MemberState(pod=self.decode, boot="d", pairs=(pair,), **load),
        )
        return RouterState(
            service=self.uid, inflight=n, members=tuple(MemberView("", True, m) for m in members)
        )

    def wait_polls(self, count):
        goal = self.polls + count
        wait_until(lambda: self.polls >= goal, f"{count} more polls", interval=0.1)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.polls += 1
        self.server.answering.wait(60)
        with contextlib.suppress(OSError):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(msgspec.json.encode(self.server.state()))

    def log_message(self, *_):
        pass


@pytest.fixture
def address():
    """Routers have a fixed port, so each stand-in takes a loopback address of its own."""
    host = "127." + ".".join(str(random.randint(1, 254)) for _ in range(3))
    try:
        socket.create_server((host, ADMIN_PORT)).close()
    except OSError as error:
        pytest.skip(f"cannot listen on {host}: {error}")
    return host


def set_status(op, name, role, **status):
    pod = op.children(name, "pods", role=role)[0]["metadata"]["name"]
    op.kubectl.patch("pod", pod, {"status": {"phase": "Running", **status}}, subresource="status")
    return pod


@pytest.fixture
def router(op, name, address):
    service = op.create(name, prefill={}, router={"replicas": 1})
    ready = [{"type": "Ready", "status": "True"}]
    pods = [set_status(op, name, role, conditions=ready) for role in ("prefill", "decode")]
    with RouterStandIn(address, service["metadata"]["uid"], *pods) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        set_status(op, name, "router", conditions=ready, podIP=address, podIPs=[{"ip": address}])
        op.kubectl.wait_condition(name, "Ready")
        wait_event(op.kubectl, name, "Ready")
        yield server
        server.answering.set()
        server.shutdown()


def test_changing_load_and_renewed_proofs_cause_no_write(op, name, router):
    assert "64 tokens, 3.0 MB at" in op.kubectl.condition(name, "KVTransfer")["message"]
    op.tap.calls.clear()

    router.wait_polls(4)

    assert op.tap.writes() == []


def test_a_restart_flaps_no_condition_while_the_first_poll_is_unanswered(op, name, router):
    before = op.kubectl.get("tdm", name)
    with op.stopped():
        router.answering.clear()
    router.wait_polls(2)  # the first has timed out

    router.answering.set()
    router.wait_polls(2)

    assert op.kubectl.get("tdm", name) == before


def test_a_silent_router_holds_up_no_repair_and_is_reported(op, name, router):
    router.answering.clear()
    router.wait_polls(1)

    op.kubectl("delete", "service", name)

    wait_until(lambda: op.kubectl.find("service", name), "the Service")
    assert "port 8001" in wait_reason(op.kubectl, name, "KVTransfer", "RoutersUnreachable")
    assert op.kubectl.condition(name, "Available")["status"] == "True"
    router.answering.set()
    op.kubectl.wait_condition(name, "Ready")


def test_an_address_that_another_service_has_taken_is_not_believed(op, name, router):
    router.uid = "another"

    assert "another service" in wait_reason(op.kubectl, name, "KVTransfer", "RoutersUnreachable")


def test_an_engine_that_runs_out_of_memory_is_reported_once_with_its_limit(op, name):
    op.create(name, decode={"resources": {"limits": {"memory": "3Gi"}}})
    ended = {"terminated": {"reason": "OOMKilled", "exitCode": 137, "startedAt": "2030-01-01T00:00:00Z"}}
    engine = {"name": "engine", "image": "x", "imageID": "", "ready": False, "lastState": ended}
    back_off = {"waiting": {"reason": "CrashLoopBackOff"}}

    for restarts, state in ((2, back_off), (3, {"running": {}}), (3, back_off)):
        pod = set_status(
            op, name, "decode", containerStatuses=[engine | {"restartCount": restarts, "state": state}]
        )
        message = wait_reason(op.kubectl, name, "Stalled", "OOMKilled")

    assert message.startswith(f"{pod}: engine ran out of memory (OOMKilled, its limit is 3Gi)")
    assert "spec.decode.resources" in message
    op.catch_up()
    assert event_reasons(op.kubectl, name).count("OOMKilled") == 1
