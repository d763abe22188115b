"""A request's spans, sent over OTLP by OpenTelemetry's own library. They hold no prompt and no answer.

Only the router's span exists while the request runs, so that the engine's can name it as their parent. Its
parts are written at the end, from the times that the access line has.
"""

import os
import time
from typing import Final
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tandem import __version__
from tandem.proxy.logs import AccessLine
from tandem.proxy.router.request import RouterRequest
from tandem.state import Tracing

_PROPAGATOR: Final = TraceContextTextMapPropagator()
_HEADERS: Final = ("traceparent", "tracestate")
_EXPORT_WITHIN: Final = 5.0
_EXPORT_EVERY_MS: Final = 1000


class OtlpSpans:
    def __init__(self, settings: Tracing, pod: str) -> None:
        url = settings.endpoint.rstrip("/")
        url += "" if urlsplit(url).path else "/v1/traces"
        own = {"service.name": os.environ.get("OTEL_SERVICE_NAME", "tandem-router"), "k8s.pod.name": pod}
        self._provider = TracerProvider(
            ParentBasedTraceIdRatio(settings.sample_ratio), Resource.create(own), shutdown_on_exit=False
        )
        exporter = OTLPSpanExporter(url, timeout=_EXPORT_WITHIN)
        self._provider.add_span_processor(
            BatchSpanProcessor(exporter, schedule_delay_millis=_EXPORT_EVERY_MS)
        )
        self._tracer = self._provider.get_tracer("tandem", __version__)

    def begin(self, request: RouterRequest) -> None:
        """Puts this span in the place of the client's, in the headers that go on."""
        headers = request.headers
        given = {
            name: value.decode("latin-1") for name in _HEADERS if (value := headers.pop(name.encode(), b""))
        }
        parent = _PROPAGATOR.extract(given, Context())
        request.span = span = self._tracer.start_span(
            request.route.name, parent, trace.SpanKind.SERVER, start_time=_nanoseconds(request.arrived)
        )
        passed: dict[str, str] = {}
        _PROPAGATOR.inject(passed, trace.set_span_in_context(span, Context()))
        headers |= {name.encode(): value.encode() for name, value in passed.items()}

    def end(self, request: RouterRequest, line: AccessLine) -> None:
        span = request.span
        if not (isinstance(span, trace.Span) and span.is_recording()):
            return
        line.trace_id = trace.format_trace_id(span.get_span_context().trace_id)
        facts = {
            "http.response.status_code": line.status,
            "error.type": line.error,
            "gen_ai.request.model": line.model,
            "gen_ai.usage.input_tokens": line.prompt_tokens,
            "gen_ai.usage.cache_read.input_tokens": line.cached_tokens,
            "gen_ai.usage.output_tokens": line.completion_tokens,
            "tandem.request_id": line.request_id,
            "tandem.tenant": line.tenant,
            "tandem.prefill_pod": line.prefill_pod,
            "tandem.decode_pod": request.attempts[-1].state.pod if request.attempts else "",
        }
        span.set_attributes({name: value for name, value in facts.items() if value not in (None, "")})  # type: ignore[misc]
        if line.status >= 500:
            span.set_status(trace.StatusCode.ERROR)
        began, ended = _nanoseconds(request.arrived), time.time_ns()
        parts = {"queue": line.queue_ms, "prefill": line.prefill_ms, "transfer": line.transfer_ms}
        context = trace.set_span_in_context(span, Context())
        for name, ms in parts.items():
            if ms is not None:
                self._tracer.start_span(name, context, start_time=began).end(
                    began := min(began + ms * 10**6, ended)
                )
        if line.queue_ms is not None and line.completion_tokens is not None:
            self._tracer.start_span("decode", context, start_time=began).end(ended)
        span.end(ended)

    def close(self) -> None:
        self._provider.shutdown()


def _nanoseconds(monotonic: float) -> int:
    return time.time_ns() - int((time.monotonic() - monotonic) * 1e9)
