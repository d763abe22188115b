"""The hand-off by slot files: prefill's sidecar answers with the saved slot, and decode's restores it."""

import asyncio
from pathlib import Path
from time import monotonic
from typing import BinaryIO

from msgspec.structs import replace

from tandem.engines.handoffs import SlotFiles
from tandem.proxy import header_names
from tandem.proxy.members import Member
from tandem.proxy.relay.client import Call
from tandem.proxy.relay.errors import Cause, HttpError, UpstreamError, quote
from tandem.proxy.relay.exchange import Exchange
from tandem.proxy.sidecar.engine_client import EngineClient
from tandem.proxy.sidecar.handoff import base
from tandem.proxy.sidecar.handoff.base import HandoffDeps, HandoffFailed, Handoffs
from tandem.proxy.sidecar.handoff.usage import CachedTokens
from tandem.proxy.sidecar.request import SidecarRequest
from tandem.proxy.sidecar.slots import SlotClaim, Slots
from tandem.state import Pair, Verdict

_PIECE_BYTES = 1 << 20


# On prefill.


async def prefill_and_send(
    engine: EngineClient, request: SidecarRequest, slot: SlotClaim, exchange: Exchange
) -> None:
    protocol = slot.slots.protocol
    # Any other request could come to lie in a slot that is about to be saved, and reach another client.
    if header_names.SLOT_FILE not in request.headers or not protocol.carries(request.path, request.fields):
        raise HttpError(400, "prefill_only", "This pod takes only hand-offs. Use the service's own address.")
    with await _start_prefill(engine, request, slot) as call:
        answer = await call.rest()
    if call.status != 200:
        exchange.respond(call.status, answer)
        return
    computed = protocol.prompt_tokens(answer)
    if computed is None:
        raise HttpError(502, "engine_failed", "The engine's answer broke off before the prompt's end.")
    engine.has_worked = request.is_accepted = True
    with slot.slots.files.temporary_file() as path:
        saved = await slot.save(path)
        request.slot = None
        slot.release()  # the upload may be slow
        if (tokens := protocol.file_tokens(saved)) != computed:
            detail = (
                quote(saved) if tokens is None else f"it held {tokens} tokens, not the prompt's {computed}"
            )
            raise HttpError(502, "not_saved", f"The slot was not saved: {detail}.")
        try:
            with path.open("rb") as file:
                await _upload(file, computed, protocol.cached_on_prefill(answer) or 0, exchange)
        except OSError as error:
            raise HttpError(502, "not_saved", f"The slot's file cannot be read: {error.strerror}.") from None


async def _start_prefill(engine: EngineClient, request: SidecarRequest, slot: SlotClaim) -> Call:
    """Returns once the engine has put the request in its slot."""
    await slot.take()
    call = engine.call(request, slot.slots.protocol.for_prefill(request.fields))
    begun = asyncio.create_task(call.answer())

    def release(_: object) -> None:
        if not begun.cancelled():
            begun.exception()  # nobody is left to hear of it
        call.close()
        slot.release()

    try:
        await asyncio.shield(begun)
    except asyncio.CancelledError:
        # Released any earlier, the slot could get this request after the next one, and be saved with it.
        request.slot = None
        begun.add_done_callback(release)
        raise
    except UpstreamError:
        call.close()
        raise
    return call


class _Backpressure:
    """Holds a file back while its reader is slow."""

    def __init__(self) -> None:
        self.open = asyncio.Event()

    def pause(self) -> None:
        self.open.clear()

    def resume(self) -> None:
        self.open.set()


async def _upload(file: BinaryIO, tokens: int, cached: int, exchange: Exchange) -> None:
    exchange.source = backpressure = _Backpressure()
    backpressure.resume()
    head = b"content-type: application/octet-stream\r\n%b: %d\r\n" % (header_names.SLOT_TOKENS, tokens)
    exchange.begin(200, b"%b%b: %d\r\n" % (head, header_names.SLOT_CACHED, cached), b"")
    while piece := await asyncio.to_thread(file.read, _PIECE_BYTES):
        await backpressure.open.wait()
        exchange.write(piece)
    exchange.end()


# On decode.


class SlotFileHandoffs(Handoffs[SlotFiles]):
    def __init__(self, slots: Slots, deps: HandoffDeps) -> None:
        super().__init__(slots.protocol, deps)
        self._slots = slots
        # When each last brought anything: by the call's own clock, and by ours, which skips our own pauses.
        self._downloads: dict[Call, tuple[float, float]] = {}

    async def attempt(self, request: SidecarRequest, member: Member) -> Call:
        protocol, slot = self.protocol, request.slot
        assert slot
        with self._slots.files.temporary_file() as path:
            tokens, cached = await self._fetch(request, member, slot, path)
            await slot.take()
            answer = await slot.restore(path)
        if protocol.file_tokens(answer) != tokens:
            raise HandoffFailed(base.PULL_FAILED, "decode did not restore the slot", answer)
        call = self.engine.call(request, protocol.for_decode(request.fields))
        call.rewriter = None if cached is None else CachedTokens(cached)
        if fault := await self.engine.answer(call):
            call.close()
            raise HandoffFailed(base.PULL_FAILED, "decode failed with the restored slot", fault)
        return call

    async def _fetch(
        self, request: SidecarRequest, member: Member, slot: SlotClaim, path: Path
    ) -> tuple[int, int | None]:
        """Writes prefill's slot to `path`. Returns its count of tokens, and how many of them were cached."""
        with self.call_prefill(request, member, request.fields, header_names.SLOT_FILE + b": 1\r\n") as call:
            self._downloads[call] = (0.0, 0.0)
            try:
                await call.answer()
                if call.status != 200:
                    raise base.prefill_rejected(call)
                if not (tokens := call.headers.get(header_names.SLOT_TOKENS, b"")).isdigit():
                    raise HandoffFailed(base.NO_PARAMETERS, "prefill answered, but sent no slot")
                began, request.prefilled = monotonic(), self.clock.now()
                with path.open("wb") as file:
                    await _download(call, file)
                    slot.file_bytes, slot.file_seconds = file.tell(), monotonic() - began
            except UpstreamError as error:
                if call not in self._downloads:
                    raise HandoffFailed(base.PULL_FAILED, str(error)) from None
                raise self.prefill_unanswered(member, error) from None
            except OSError as problem:
                detail = f"the slot's file cannot be written: {problem.strerror}"
                raise HandoffFailed(base.PULL_FAILED, detail) from None
            finally:
                self._downloads.pop(call, None)
        cached = call.headers.get(header_names.SLOT_CACHED, b"")  # a sidecar of the first release sends none
        return int(tokens), int(cached) if cached.isdigit() else None

    def tick(self) -> None:
        """A file that has begun to come may take any time, as long as it moves."""
        super().tick()
        now, limit = self.clock.now(), self.runtime.settings.stall_timeout
        for call, (heard, when) in list(self._downloads.items()):
            is_ours_to_move = call.connection is None or call.connection.paused  # for a slow disk
            if call.heard != heard or not call.heard or is_ours_to_move:
                self._downloads[call] = (call.heard, now)
            elif now - when > limit and not call.failure:
                del self._downloads[call]
                call.abort(UpstreamError(Cause.STALLED, f"the slot's file stopped coming for {limit:g}s"))

    async def trial(self, pair: Pair, request: SidecarRequest, member: Member, tokens: int) -> Pair:
        request.slot = slot = SlotClaim(self._slots, request.path, request.fields)
        try:
            cached = self.protocol.cached_tokens(await self.trial_answer(request, member)) or 0
        finally:
            slot.release()
        if cached < tokens - 1:  # the last is always computed, since it gives the answer's first
            detail = f"decode restored the slot, but kept only {cached} of the prompt's {tokens} tokens"
            return replace(pair, verdict=Verdict.BROKEN, detail=detail)
        return replace(
            pair, verdict=Verdict.PROVEN, tokens=cached, bytes=slot.file_bytes, seconds=slot.file_seconds
        )


async def _download(call: Call, file: BinaryIO) -> None:
    while call.body or not call.complete:
        if not call.body:
            await call.more()
        piece, call.body = call.body, b""
        call.pause()
        await asyncio.to_thread(file.write, piece)
        call.resume()
