"""What a router keeps of a stream in order to resume it: the notes of the frames that it has passed on."""

from typing import Final

from tandem.engines.resuming import Obstacle
from tandem.proxy import frames
from tandem.proxy.frames import Break
from tandem.proxy.relay.client import Rewriter
from tandem.proxy.relay.exchange import Exchange
from tandem.proxy.request import Request
from tandem.proxy.router.usage_stream import UsageEvents

_SHARE: Final = 4  # all journals together take at most this part of the budget, so new requests still fit
_FIRST_STEP: Final = 2 << 10
_MAX_NOTES: Final = 8 << 20
_STEP_BYTE: Final = 0x5B
_CAUSES: Final = {
    each.encode(): each for each in (*Obstacle.ALL, Break.ENGINE_FAILED, Break.POD_LOST, Break.HANDED_OVER)
}


class JournalMemory:
    def __init__(self) -> None:
        self.used = 0  # by all journals, with their requests' bodies


def known_cause(word: bytes) -> str:
    """A later release's sidecar may have others."""
    return _CAUSES.get(word, Obstacle.UNSUPPORTED)


class Journal(Rewriter):
    """Turns frames into the client's events. The request keeps its body for as long as this is of use."""

    def __init__(
        self, request: Request, exchange: Exchange, memory: JournalMemory, kv_key: str, usage: UsageEvents
    ) -> None:
        self._request, self._exchange, self._memory = request, exchange, memory
        self.kv_key = kv_key  # of the pod that began the answer
        self.notes = bytearray()
        self.obstacle = ""  # why the stream can no longer be resumed
        self.has_finished = False
        self.cause = ""  # of a break that the sidecar has told of
        self.error = b""  # the event for that break
        self._notes_capacity = self._counted = 0
        self._partial = bytearray()
        # The usage is in the last events, which are in no frame of steps. A message's begins in its first.
        self._usage, self._wants_start = usage, request.route.last_event == b"message_stop"

    def begin(self) -> None:
        """For each pod's stream."""
        self.cause, self.error, self._partial = "", b"", bytearray()
        self._reserve_memory()

    def rewrite(self, piece: bytes, *, is_last: bool) -> bytes:
        cut, end = piece.find(frames.NOTE), piece.find(frames.END)
        if end == len(piece) - 1 and 0 <= cut < end and piece[cut + 1] == _STEP_BYTE and not self._partial:
            self._keep(piece[cut + 1 :])  # nearly always: one token's frame
            return self._read(piece[:cut], is_last=False) if self._wants_start else piece[:cut]
        self._partial += piece
        if end < 0:
            return b""
        whole = bytes(self._partial).split(frames.END)
        self._partial = bytearray(whole.pop())
        return b"".join([self._take(frame) for frame in whole])

    def survives_break(self) -> bool:
        return not self.obstacle

    def give_up(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle
        self.notes = bytearray()
        self._request.release_body()
        self._memory.used -= self._counted
        self._notes_capacity = self._counted = 0
        self._exchange.release_body()

    def _take(self, frame: bytes) -> bytes:
        events, _, note = frame.partition(frames.NOTE)
        if note.startswith(frames.STEP):
            self._keep(note + frames.END)
        elif note.startswith(frames.UNRECORDED):
            self.give_up(known_cause(note[1:]))
        elif note.startswith(frames.BROKEN):
            self.cause, self.error = known_cause(note[1:]), events
            return b""
        self.has_finished |= note == frames.FINISHED
        return self._read(events, is_last=self.has_finished)

    def _read(self, events: bytes, *, is_last: bool) -> bytes:
        self._wants_start = False
        return self._usage.rewrite(events, is_last=is_last)

    def _keep(self, note: bytes) -> None:
        if not self.obstacle:
            self.notes += note
            if len(self.notes) > self._notes_capacity:
                self._reserve_memory()

    def _reserve_memory(self) -> None:
        if self.obstacle:
            return
        size, memory, exchange = len(self.notes), self._memory, self._exchange
        capacity = size + max(size // 4, _FIRST_STEP)  # a bytearray, too, grows by more than it needs
        total = len(self._request.body) + capacity
        fits_share = memory.used - self._counted + total <= exchange.budget.capacity // _SHARE
        if size <= _MAX_NOTES and fits_share and exchange.keep(total):
            memory.used += total - self._counted
            self._notes_capacity, self._counted = capacity, total
        else:
            self.give_up(Obstacle.MEMORY)
