"""The stages that a request has only if the router asks for a recorded stream.

take the journal -> (parse) -> record, or continue -> (get the answer) -> join -> deliver
"""

import re
from typing import Any, Final

import msgspec

from tandem.engines import resuming
from tandem.engines.bounded_json import TooManyFields
from tandem.engines.fields import Fields, is_true
from tandem.engines.resuming import CannotResume, Obstacle, Sent
from tandem.proxy import header_names
from tandem.proxy.relay.client import Call
from tandem.proxy.relay.errors import Cause, HttpError, UpstreamError, quote
from tandem.proxy.relay.exchange import Exchange
from tandem.proxy.sidecar.admission import Admission
from tandem.proxy.sidecar.engine_client import EngineClient, http_error_for
from tandem.proxy.sidecar.request import SidecarRequest
from tandem.proxy.sidecar.resume import notes
from tandem.proxy.sidecar.resume.chunks import ChunkSplice
from tandem.proxy.sidecar.resume.messages import MessageSplice
from tandem.proxy.sidecar.resume.recorder import FrameTap, Recorder, Recording, cause_of_break
from tandem.proxy.sidecar.resume.responses import ResponseSplice
from tandem.proxy.sidecar.resume.splice import Splice
from tandem.proxy.stream import TokenStream, stream_broken

_SPLICES: Final[dict[bytes, Any]] = {
    resuming.CHAT: ChunkSplice,
    resuming.COMPLETIONS: ChunkSplice,
    resuming.MESSAGES: MessageSplice,
    resuming.RESPONSES: ResponseSplice,
}
_RESUME: Final = re.compile(rb"(\d{1,7}) (\d{1,2})")
_UNREADABLE: Final = (ValueError, LookupError, TypeError, RecursionError, msgspec.MsgspecError, TooManyFields)


def begin(engine: EngineClient, admission: Admission, request: SidecarRequest) -> "Resumption | None":
    if header_names.RECORD in request.headers and engine.wire.resume and request.path in _SPLICES:
        return Resumption(engine, admission, request)
    return None


class Resumption:
    """One request's way through these stages."""

    def __init__(self, engine: EngineClient, admission: Admission, request: SidecarRequest) -> None:
        """Takes the journal off the end of the body."""
        assert engine.wire.resume
        self._engine, self._admission, self._request = engine, admission, request
        self._resuming = engine.wire.resume
        self._recording = Recording()
        self._journal, self._tries = b"", 0
        self._sent: Sent | None = None
        if found := _RESUME.fullmatch(request.headers.get(header_names.RESUME, b"")):
            start = max(len(request.body) - int(found[1]), 0)
            self._journal, self._tries = bytes(request.body[start:]), int(found[2])
            del request.body[start:]

    @property
    def continues(self) -> bool:
        return bool(self._journal)

    def record(self) -> None:
        """Edits the request so that its stream can be resumed."""
        try:
            self._edit(self._request.fields)
        except CannotResume as refusal:
            self._recording.obstacle = refusal.obstacle
        except _UNREADABLE:
            self._recording.obstacle = Obstacle.UNSUPPORTED

    def _edit(self, rest: Fields) -> None:
        """`rest` is the client's request, or its continuation."""
        request, given = self._request, self._request.fields
        added = self._resuming.recording_fields(request.path, given)
        self._recording.hides_ids = bool(added) and not is_true(given, "return_token_ids")
        if added or rest is not given:
            request.fields, request.is_edited = rest | added, True

    async def continue_answer(self) -> None:
        """Replaces the request with the one that gives the rest of its answer."""
        request, given = self._request, self._request.fields
        try:
            sent, facts = notes.read(self._journal)
            self._journal = b""
            continuation = await self._resuming.continuation(
                request.path, given, sent, self._ask, self._tries
            )
            self._recording.splice = _SPLICES[request.path](given, sent, facts, continuation)
            self._edit(continuation.fields)
        except CannotResume as refusal:
            raise self._refuse(refusal) from None
        except UpstreamError as failure:
            raise http_error_for(failure, is_second_engine=False) from None
        except _UNREADABLE as error:
            raise self._refuse(CannotResume(Obstacle.UNSUPPORTED, type(error).__name__)) from None
        self._sent = sent

    async def deliver(self, call: Call, exchange: Exchange, stream: TokenStream) -> None:
        self._request.release_body()
        exchange.release_body()
        recorder, first = Recorder(self._recording, stream, exchange, self._cause_of_break), b""
        if splice := self._recording.splice:
            first = await self._join(call, recorder, splice)
        call.body = first + recorder.rewrite(call.body, is_last=call.complete)
        recorder.inner, call.rewriter = call.rewriter, recorder
        call.headers[header_names.RECORD] = b"1"
        exchange.tap = FrameTap(recorder)
        if recorder.is_over:
            call.abort(UpstreamError(Cause.CLOSED, "the stream is over"))
        recorder.hang_up = lambda: call.abort(UpstreamError(Cause.CLOSED, "the stream is over"))
        detail = ""
        try:
            await call.pipe(exchange)
        except UpstreamError as error:
            detail = str(error)
        finally:
            recorder.hang_up = call.rewriter = None  # they would make a cycle
        stream.observe_end()
        if not recorder.is_over:
            raise stream_broken(detail)
        exchange.end()

    async def _join(self, call: Call, recorder: Recorder, splice: Splice) -> bytes:
        """Reads the continuation until its start can be checked. Returns the frames so far."""
        first = b""
        while True:
            piece, call.body = call.body, b""
            first += recorder.rewrite(piece, is_last=call.complete)
            if recorder.refusal:
                raise self._refuse(recorder.refusal)
            if splice.has_joined:
                break
            if recorder.has_broken or (call.complete and not recorder.is_over):
                raise HttpError(502, "engine_failed", "The engine failed at the start of a continuation.")
            if recorder.is_over:
                raise self._refuse(CannotResume(Obstacle.REFUSED, "the engine answered with an error"))
            await call.more()
        assert self._sent
        sent, self._sent = self._sent, None
        try:
            await self._resuming.check(sent, splice.first, self._ask)
        except CannotResume as refusal:
            raise self._refuse(refusal) from None
        return first

    async def _ask(self, path: bytes, body: object) -> dict[str, Any]:
        status, answer = await self._engine.pool.fetch(path, msgspec.json.encode(body))
        if status != 200:
            raise CannotResume(Obstacle.CHECK, f"{path.decode()} answered {status}: {quote(answer)}")
        return msgspec.json.decode(answer, type=dict[str, Any])

    def _cause_of_break(self) -> str:
        is_draining = self._admission.draining_since is not None
        return cause_of_break(is_draining=is_draining, has_broken_prefill=self._request.has_broken_prefill)

    def _refuse(self, refusal: CannotResume) -> HttpError:
        line = b"%b: %b\r\n" % (header_names.OBSTACLE, refusal.obstacle.encode())
        return HttpError(409, "cannot_resume", f"The stream cannot be resumed: {refusal}.", line)
