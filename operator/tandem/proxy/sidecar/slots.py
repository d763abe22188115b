"""An engine's slots, where the sidecar owns them: a request is pinned to one that no other request has."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Collection, Iterator
from pathlib import Path

import msgspec

from tandem.engines.fields import Fields
from tandem.engines.handoffs import SlotFiles
from tandem.proxy.prompt.hashes import read_prompt
from tandem.proxy.relay.client import Call, ConnectionPool
from tandem.proxy.relay.errors import UpstreamError
from tandem.proxy.relay.headers import JSON
from tandem.proxy.request import read_json

log = logging.getLogger(__name__)

Hashes = frozenset[int]  # of a prompt's prefixes

_LIST_SLOTS_WITHIN = 5.0
_SWEEP_EVERY = 2.0
_SUFFIX = ".slot"
_PROBE_HASHES: Hashes = frozenset({0})  # so that probes keep to one slot


class SlotTable:
    """Which slots are free, and which of them suits a prompt. No I/O."""

    def __init__(self, count: int) -> None:
        # What each free slot holds, the longest unused first.
        self._free: dict[int, Hashes] = dict.fromkeys(reversed(range(count)), frozenset())
        self.maybe_busy: set[int] = set()  # an abandoned request may still be running there

    def take(self, hashes: Hashes, busy: Collection[int] = ()) -> int:
        """The slot of which the prompt keeps most, if that is half or more; else the longest unused."""
        idle = [slot for slot in self._free if slot not in busy] or list(self._free)

        def kept(slot: int) -> int:
            shared = len(hashes & self._free[slot])
            return shared if 2 * shared >= len(self._free[slot]) else 0

        slot = max(idle, key=kept)
        del self._free[slot]
        return slot

    def release(self, slot: int, hashes: Hashes) -> None:
        self._free[slot] = hashes


class SlotFolder:
    """The folder that the engine saves slots to. A file's name is used once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._wanted: set[Path] = set()
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            folder.chmod(0o777)  # the engine is another user

    @contextlib.contextmanager
    def temporary_file(self) -> Iterator[Path]:
        path = self._folder / f"{os.urandom(12).hex()}{_SUFFIX}"
        self._wanted.add(path)
        try:
            yield path
        finally:
            self._wanted.discard(path)
            _remove(path)

    async def keep_tidy(self) -> None:
        """The engine may write a file after its request has gone, or an earlier sidecar has."""
        while True:
            for path in set(self._folder.glob(f"*{_SUFFIX}")) - self._wanted:
                _remove(path)
            await asyncio.sleep(_SWEEP_EVERY)


def _remove(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        log.error("a slot file cannot be removed: %s", error)


class Slots:
    def __init__(self, protocol: SlotFiles, engine: ConnectionPool, count: int) -> None:
        self.protocol, self.engine, self.count = protocol, engine, count
        self.files = SlotFolder(protocol.folder)
        self.table = SlotTable(count)
        self.unpinned = 0  # requests that run in slots of the engine's choice
        self._vacancies = asyncio.Semaphore(count)

    async def take(self, hashes: Hashes) -> int:
        await self._vacancies.acquire()
        try:
            busy = await self._list_busy() if self.unpinned or self.table.maybe_busy else ()
        except BaseException:
            self._vacancies.release()
            raise
        return self.table.take(hashes, busy)

    def release(self, slot: int, hashes: Hashes) -> None:
        self.table.release(slot, hashes)
        self._vacancies.release()

    async def _list_busy(self) -> set[int]:
        """A request that is pinned to a busy slot would wait for it, though others are idle."""
        suspected = set(self.table.maybe_busy)
        try:
            async with asyncio.timeout(_LIST_SLOTS_WITHIN):
                _, answer = await self.engine.fetch(self.protocol.slots_path)
        except (UpstreamError, TimeoutError):
            return suspected
        busy = self.protocol.busy_slots(answer)
        self.table.maybe_busy -= suspected - busy
        return busy

    @contextlib.asynccontextmanager
    async def for_probe(self, body: bytes) -> AsyncIterator[bytes]:
        """The probe's body, pinned to a slot that it holds meanwhile."""
        if self._vacancies.locked():  # it must go out all the same, or a hang would never show
            yield body
            return
        await self._vacancies.acquire()
        slot = self.table.take(_PROBE_HASHES, self.table.maybe_busy)
        try:
            yield msgspec.json.encode(self.protocol.pinned(msgspec.json.decode(body, type=Fields), slot))
        finally:
            self.release(slot, _PROBE_HASHES)


class SlotClaim:
    """One request's claim to a slot, which it takes as late as it can, and must release."""

    def __init__(self, slots: Slots, path: bytes, fields: Fields, body: bytearray | None = None) -> None:
        self.slots = slots
        self._can_pin = slots.protocol.can_pin(path, fields)
        self._hashes = _PROBE_HASHES
        if body and self._can_pin:
            self._hashes = frozenset(read_json(read_prompt, body).hashes)
        self.number: int | None = None
        self.last_call: Call | None = None  # if it is unfinished at the release, the slot may be busy still
        self.file_bytes, self.file_seconds = 0, 0.0  # of the file that came for it
        slots.unpinned += not self._can_pin

    async def take(self) -> None:
        """Waits for a slot, unless the engine has to choose one for this request."""
        if self._can_pin and self.number is None:
            self.number = await self.slots.take(self._hashes)

    def release(self) -> None:
        slots = self.slots
        slots.unpinned -= not self._can_pin
        if self.last_call and not self.last_call.complete:
            slots.table.maybe_busy.update(range(slots.count) if self.number is None else [self.number])
        if self.number is not None:
            slots.release(self.number, self._hashes)

    def pinned(self, fields: Fields) -> Fields:
        return self.slots.protocol.pinned(fields, self.number)

    async def save(self, path: Path) -> bytes:
        assert self.number is not None
        return await self._post(*self.slots.protocol.save(self.number, path.name))

    async def restore(self, path: Path) -> bytes:
        assert self.number is not None
        return await self._post(*self.slots.protocol.restore(self.number, path.name))

    async def _post(self, target: bytes, body: bytes) -> bytes:
        with self.slots.engine.call(b"POST", target, JSON, body) as self.last_call:
            return await self.last_call.whole()
