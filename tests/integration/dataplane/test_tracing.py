"""Spans over OTLP, to a receiver that reads them with OpenTelemetry's own protocol classes."""

import http.server
import subprocess
import sys
import threading

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.dataplane import until
from tests.support.tenants import access_line

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.bodies.append((self.path, body))
        self.server.answering.wait(60)
        self.send_response(200)
        self.send_header("content-length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


class Collector(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.bodies, self.answering = f"http://127.0.0.1:{self.server_port}", [], threading.Event()
        self.answering.set()

    def spans(self):
        batches = [ExportTraceServiceRequest.FromString(body) for _, body in self.bodies]
        scopes = [scope for batch in batches for each in batch.resource_spans for scope in each.scope_spans]
        return [span for scope in scopes for span in scope.spans]

    def handle_error(self, *_):
        """A router that has gone."""


@pytest.fixture
def collector():
    with Collector() as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.answering.set()
        server.shutdown()


def test_spans_join_the_clients_trace_and_are_the_engines_parent(rig, collector):
    rig.configure(tracing={"endpoint": collector.url, "sampleRatio": 0})
    prefill, decode, router = rig.pod("prefill"), rig.pod("decode"), rig.router()
    rig.start()

    router.complete("not sampled")
    headers = {"traceparent": f"00-{TRACE}-{PARENT}-01", "x-request-id": "traced"}
    router.complete("a private prompt", stream=True, headers=headers)

    until(lambda: len(collector.spans()) == 5)
    spans = {span.name: span for span in collector.spans()}
    root, parts = spans["completions"], [spans[name] for name in ("queue", "prefill", "transfer", "decode")]
    assert ({span.trace_id.hex() for span in spans.values()}, root.parent_span_id.hex()) == ({TRACE}, PARENT)
    assert {span.parent_span_id for span in parts} == {root.span_id}
    assert [span.end_time_unix_nano for span in parts[:-1]] == [
        span.start_time_unix_nano for span in parts[1:]
    ]
    assert {each.key: each.value.int_value for each in root.attributes}["gen_ai.usage.output_tokens"] == 4
    for pod in (prefill, decode):
        (sent,) = (each for each in pod.engine.requests() if "private" in each.body)
        assert sent.headers["traceparent"] == f"00-{TRACE}-{root.span_id.hex()}-01"
    assert {(path, b"private" in body) for path, body in collector.bodies} == {("/v1/traces", False)}
    assert access_line(router, "traced")["traceId"] == TRACE


def test_it_is_turned_on_while_running_and_a_stuck_collector_costs_no_request(rig, collector):
    _, router = rig.pod(), rig.router()
    rig.start()
    collector.answering.clear()
    rig.configure(tracing={"endpoint": collector.url})

    until(lambda: router.complete("a", headers={"traceparent": "nonsense"}) and collector.bodies)
    for _ in range(50):
        router.complete("a")

    router.process.terminate()
    assert router.process.wait(60) == 0


def test_the_library_is_not_loaded_where_tracing_is_off():
    code = "import sys, tandem.cli.router; print([name for name in sys.modules if 'opentelemetry' in name])"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
        == "[]\n"
    )
