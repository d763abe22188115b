"""Turns an engine's stream into frames, so that it can be resumed from the end of any of them.

A frame ends only with text. So these wait:

| Event | Waits for | Since |
| --- | --- | --- |
| An opening event | The first text | Until then, the request can simply be sent again |
| A token with no text | The next text | It may be half a character, or the start of a marker |
| A tool call | The end of the stream | No engine's parser can go on from the middle of one |
| The finish reason | The end of the stream | Nothing is left to continue, and the usage is yet to come |
"""

import re
from collections.abc import Callable
from time import monotonic
from typing import ClassVar, Final

from tandem.engines.fields import raw
from tandem.engines.resuming import CannotResume, Obstacle
from tandem.proxy import frames, sse
from tandem.proxy.frames import Break
from tandem.proxy.relay.client import Rewriter
from tandem.proxy.relay.errors import HttpError
from tandem.proxy.relay.exchange import Exchange, Tap
from tandem.proxy.sidecar.resume import notes
from tandem.proxy.sidecar.resume.events import READERS, Kind
from tandem.proxy.sidecar.resume.notes import Step
from tandem.proxy.sidecar.resume.splice import Splice
from tandem.proxy.stream import TokenStream, stream_broken

_IDS: Final = re.compile(rb'token_ids": ?\[[\d, ]*\]')  # inside a text, the quote would be escaped
_NO_IDS: Final = b'token_ids":null'
_HOLD_STEP: Final = 16 << 10
_MAX_HELD: Final = 4 << 20


class Recording:
    """What a sidecar has decided about a stream that the router wants recorded."""

    def __init__(self) -> None:
        self.obstacle = ""  # if there is one, the events are only passed on
        self.hides_ids = False  # we asked for them, and the client did not
        self.splice: Splice | None = None


class Recorder(Rewriter):
    def __init__(
        self, recording: Recording, stream: TokenStream, exchange: Exchange, cause: Callable[[], str]
    ) -> None:
        """`cause` says what a break is to be put down to, at that time."""
        self._stream, self._exchange, self._cause = stream, exchange, cause
        self._read, self._splice = READERS[stream.request.path], recording.splice
        self._hides_ids, self._obstacle = recording.hides_ids, recording.obstacle
        self._splitter = sse.Splitter()
        self.inner: Rewriter | None = None  # comes first
        self.hang_up: Callable[[], None] | None = None  # on the engine, once its stream is of no more use
        self.refusal: CannotResume | None = None  # from the splice
        self.has_broken = self.is_over = False
        self._is_opening = self._splice is None
        self._holds_all = self._has_finished = self._has_told = False
        self._events: list[bytes] = []  # since the last frame. The first `_ready` of them go in the next
        self._ready = self._held_bytes = 0
        self._notes: list[bytes] = []  # of the ready events
        self._held_ids: list[int] = []
        self._facts: notes.Facts = {"kept": raw(self._splice.moved)} if self._splice else {}
        self._error = b""

    def rewrite(self, piece: bytes, *, is_last: bool) -> bytes:
        if self.is_over:
            return b""
        if self.inner:
            piece = self.inner.rewrite(piece, is_last=is_last)
        if piece:
            self._stream.saw(piece, monotonic())
        events = self._splitter.feed(piece)
        if is_last and (rest := self._splitter.rest()) and self._stream.has_ended:
            events.append(rest)
        splice = self._splice
        try:
            for event in events:
                for each in splice.feed(event) if splice else [event]:
                    self._add(each)
        except CannotResume as refusal:
            self.refusal = refusal.with_traceback(None)
            return self._end(self._frame() + self._break(refusal.obstacle, stream_broken(), b""))
        if self.has_broken:
            return self._end(self._frame() + self._break(self._cause(), stream_broken(), self._error))
        if (splice and splice.has_ended) or (is_last and self._is_whole()):
            self._ready = len(self._events)
            return self._end(self._frame(is_last=True))
        return self._frame()

    def error_frame(self, error: HttpError) -> bytes:
        cause = Obstacle.TIMEOUT if error.code == Obstacle.TIMEOUT else self._cause()
        return b"" if self.is_over else self._break(cause, error, b"")

    def _is_whole(self) -> bool:
        """A response's stream has no fixed last event."""
        has_last = bool(self._stream.request.route.last_event or self._has_finished or self._obstacle)
        return has_last and self._stream.has_ended

    def _add(self, event: bytes) -> None:
        if self.has_broken:
            return
        data = sse.data_of(event)
        kind, step = self._read(data, self._is_opening) if data else (Kind.PLAIN, Step())
        if kind == Kind.ERROR:
            if not sse.is_error(data) or sse.is_engine_error(data):
                self.has_broken, self._error = True, event if sse.is_error(data) else b""
                return
            self._obstacle = self._obstacle or Obstacle.REFUSED  # the client's own mistake
        elif kind == Kind.FOREIGN:
            self._obstacle = self._obstacle or Obstacle.UNSUPPORTED
        elif kind != Kind.PLAIN:
            self._holds_all = True
            self._has_finished |= kind == Kind.FINISH
        if self._hides_ids:
            event = _IDS.sub(_NO_IDS, event)
        self._events.append(event)
        if self._obstacle:
            self._ready = len(self._events)
        elif self._holds_all or not (step.text or step.reasoning):
            self._hold(step, len(event))
        else:
            self._release(step)

    def _hold(self, step: Step, size: int) -> None:
        self._held_ids += step.ids
        self._facts.update(step.facts)
        self._held_bytes += size
        if self._held_bytes > self._exchange.held + _HOLD_STEP and (
            self._held_bytes > _MAX_HELD or not self._exchange.keep(self._held_bytes)
        ):
            self._obstacle, self._ready = Obstacle.MEMORY, len(self._events)

    def _release(self, step: Step) -> None:
        if self._held_ids:
            step.ids, self._held_ids = self._held_ids + step.ids, []
        if self._facts:
            step.facts, self._facts = self._facts | step.facts, {}
        if self._is_opening and self._hides_ids and "prompt_ids" not in step.facts:
            self._obstacle = Obstacle.UNSUPPORTED  # the engine gives no ids
        self._notes.append(notes.write(step))
        self._ready = len(self._events)
        self._is_opening, self._held_bytes = False, 0

    def _frame(self, *, is_last: bool = False) -> bytes:
        if not (self._ready or is_last):
            return b""
        events = b"".join(self._events[: self._ready])
        del self._events[: self._ready]
        steps, self._notes, self._ready = b"\n".join(self._notes), [], 0
        if is_last:
            return frames.frame(events, frames.FINISHED)
        if not self._obstacle:
            return frames.frame(events, steps)
        note, self._has_told = b"" if self._has_told else frames.UNRECORDED + self._obstacle.encode(), True
        return frames.frame(events, note)

    def _break(self, cause: str, error: HttpError, event: bytes) -> bytes:
        event = event or sse.event(error.body, self._stream.request.route.error_event)
        return frames.frame(event, frames.BROKEN + (self._obstacle or cause).encode())

    def _end(self, last: bytes) -> bytes:
        self.is_over = True
        if self.hang_up and (self.has_broken or self.refusal or (self._splice and self._splice.has_ended)):
            self.hang_up()
        return last


class FrameTap(Tap):
    """Ends a recorded stream that fails. The recorder follows its bytes, and the router fills silences."""

    headers: ClassVar[bytes] = sse.CONTENT_TYPE

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def saw(self, piece: bytes, now: float) -> None:
        pass

    def filler(self, now: float) -> bytes:
        return b""

    def error_bytes(self, error: HttpError) -> bytes:
        return self._recorder.error_frame(error)


def cause_of_break(*, is_draining: bool, has_broken_prefill: bool) -> str:
    if is_draining:
        return Break.HANDED_OVER
    return Obstacle.SECOND_ENGINE if has_broken_prefill else Break.ENGINE_FAILED
