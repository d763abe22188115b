"""Gets a stream's usage from its engine, and keeps it from a client that did not ask for it."""

import re
from typing import Final

import msgspec

from tandem.engines.bounded_json import read_object
from tandem.engines.fields import TRUE, is_true, raw, start_of
from tandem.proxy import sse
from tandem.proxy.relay.client import Rewriter
from tandem.proxy.usage import Usage

_ASKING: Final = b',"stream_options":{"include_usage":true}}'
GROWTH: Final = len(_ASKING)
_TAIL_BYTES: Final = 4096
_LONGEST_EVENT: Final = 4 << 20
_FINISHES: Final = re.compile(rb'"finish_reason": ?"')
_HAS_COUNTS: Final = re.compile(rb'"(?:usage|timings)": ?\{')
_FINGERPRINT: Final = b'"system_fingerprint"'
_NO_FINGERPRINT: Final = b'"system_fingerprint":null'


def ask_for_usage(body: bytearray, has_options: bool) -> bytearray | None:
    """The body of a request for a stream, edited. None if it asks already, or its engine is to refuse it."""
    if not has_options:
        del body[body.rindex(b"}") :]
        body += _ASKING
        return body
    fields = read_object(body)
    stated = fields["stream_options"]
    if start_of(stated) != b"null" and not start_of(stated).startswith(b"{"):
        return None
    options = {} if start_of(stated) == b"null" else read_object(stated)
    if "include_usage" in options and start_of(options["include_usage"]) not in (b"false", b"null"):
        return None
    if is_true(options, "continuous_usage_stats"):  # it has no effect until usage is included
        del options["continuous_usage_stats"]
    return bytearray(msgspec.json.encode(fields | {"stream_options": raw(options | {"include_usage": TRUE})}))


class UsageEvents(Rewriter):
    def __init__(self, usage: Usage, *, hides: bool) -> None:
        self._usage, self._hides, self._edits = usage, hides, hides
        self._splitter: sse.Splitter | None = sse.Splitter()  # None: what comes is no stream of events
        self._finish = b""  # it waits for the next event, from which it may get a field

    def rewrite(self, piece: bytes, *, is_last: bool) -> bytes:
        splitter = self._splitter
        if splitter is None:
            return piece
        events = splitter.feed(piece)
        passed = (
            self._take(events[0]) if len(events) == 1 else b"".join([self._take(each) for each in events])
        )
        if is_last or splitter.pending_bytes > _LONGEST_EVENT:
            passed, self._finish, self._splitter = passed + self._finish + splitter.rest(), b"", None
        return passed if self._edits else piece

    def _take(self, event: bytes) -> bytes:
        finish, self._finish = self._finish, b""
        answer = self._usage.read(sse.data_of(event)) if _HAS_COUNTS.search(event) else None
        if not self._hides:
            return event
        if answer is None:
            if _FINISHES.search(event):
                self._finish = event
                return finish
        elif bytes(answer.choices) == b"[]":
            return _with_fingerprint(finish, bytes(answer.system_fingerprint))
        else:
            self._hides = False  # this engine tells every client
        return finish + event if finish else event


class UsageTail(Rewriter):
    """For an answer that is too large to be held whole."""

    def __init__(self, usage: Usage) -> None:
        self._usage, self._tail = usage, b""

    def rewrite(self, piece: bytes, *, is_last: bool) -> bytes:
        self._tail = (self._tail + piece[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        if is_last:
            self._usage.read_tail(self._tail)
        return piece


def _with_fingerprint(event: bytes, fingerprint: bytes) -> bytes:
    """vLLM puts it in a stream's last event, which the usage now is."""
    if not (fingerprint.startswith(b'"') and event.endswith(b"}\n\n")):
        return event
    field = b"%b:%b" % (_FINGERPRINT, fingerprint)
    if _FINGERPRINT in event:
        return event.replace(_NO_FINGERPRINT, field)
    return b"%b,%b}\n\n" % (event[:-3], field)
