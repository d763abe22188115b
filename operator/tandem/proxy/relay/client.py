"""The calling side: pooled connections to one address, and calls whose answers can be held or piped."""

import asyncio
import errno
from abc import ABC, abstractmethod
from time import monotonic
from typing import Final, Self

import httptools

from tandem.proxy.relay.errors import Cause, UpstreamError
from tandem.proxy.relay.exchange import Exchange
from tandem.proxy.relay.headers import HOP_BY_HOP, JSON, Headers, crossing
from tandem.proxy.relay.protocol import BaseProtocol

CONNECT_SECONDS: Final = 3.0
# An answer up to this size is held until it is whole, so a break can still be retried.
HELD_BYTES: Final = 1 << 20
_WHOLE_BYTES: Final = 64 << 20
_HEAD_BYTES: Final = 256 << 10
_JOINED_BYTES: Final = 16 << 10  # up to here, a copy costs less than a write of two parts
_NOT_RELAYED: Final = HOP_BY_HOP | {b"x-request-id", b"server"}
_OUT_OF_RESOURCES: Final = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EADDRNOTAVAIL)

Body = bytes | bytearray


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _closed() -> UpstreamError:
    return UpstreamError(Cause.CLOSED, "the connection was closed")


class Rewriter(ABC):
    """Edits an answer as it comes in."""

    @abstractmethod
    def rewrite(self, piece: bytes, *, is_last: bool) -> bytes:
        """May hold some back until the next piece."""

    def survives_break(self) -> bool:
        """Whether the answer could go on in another call, were this one aborted."""
        return False


class ConnectionPool:
    def __init__(self, host: str, port: int, idle_seconds: float) -> None:
        self.host, self.port = host, port
        self.address = join_address(host, port)
        self.idle_seconds = idle_seconds
        self.idle: dict[Connection, float] = {}  # since when; the newest last
        self.calls: set[Call] = set()
        self.last_answer = 0.0  # when a call was last answered whole
        self.socket_options: list[tuple[int, int, int]] = []  # for each new connection
        self._host_line = self.address.encode()

    def call(self, method: bytes, target: bytes, headers: bytes = b"", body: Body = b"") -> "Call":
        """A call, to be closed. Its first wait sends it, and closing cancels whatever is unfinished."""
        start = b"%b %b HTTP/1.1\r\nhost: %b\r\n" % (method, target, self._host_line)
        return Call(self, b"%b%bcontent-length: %d\r\n\r\n" % (start, headers, len(body)), body)

    async def fetch(self, target: bytes, body: bytes = b"", headers: bytes = b"") -> tuple[int, bytes]:
        """GET, or POST if there is a body: the status and the whole answer."""
        with self.call(
            b"POST" if body else b"GET", target, headers + JSON if body else headers, body
        ) as call:
            answer = await call.whole()
            return call.status, answer

    def sweep(self, now: float) -> None:
        for connection in [
            connection for connection, since in self.idle.items() if now - since > self.idle_seconds
        ]:
            del self.idle[connection]
            connection.transport.close()

    def close(self) -> None:
        self.idle_seconds = -1.0
        self.sweep(monotonic())

    def take(self) -> "Connection | None":
        while self.idle:
            connection, since = self.idle.popitem()
            if monotonic() - since < self.idle_seconds and not connection.transport.is_closing():
                return connection
            connection.transport.close()
        return None

    async def connect(self) -> "Connection":
        loop, connection = asyncio.get_running_loop(), Connection(self)
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                await loop.create_connection(connection.as_protocol, self.host, self.port)
        except ConnectionRefusedError:
            raise UpstreamError(Cause.REFUSED, "the connection was refused") from None
        except OSError as error:
            cause = Cause.EXHAUSTED if error.errno in _OUT_OF_RESOURCES else Cause.UNREACHABLE
            raise UpstreamError(cause, f"no connection: {error.strerror or 'timed out'}") from None
        for option in self.socket_options:
            if not connection.transport.is_closing():
                connection.transport.get_extra_info("socket").setsockopt(*option)
        return connection


class Call:
    """One request to a peer, and its answer so far."""

    def __init__(self, pool: ConnectionPool, head: bytes, payload: Body) -> None:
        self.pool, self.head, self.payload = pool, head, payload
        self.connection: Connection | None = None
        self.status = self.wanted = 0
        self.headers: Headers = {}
        self.body = b""  # what has come and is not yet piped
        self.streaming = self.complete = False
        self.single_use = False  # if set, the request is never written a second time
        self.rewriter: Rewriter | None = None
        self.sent = 0.0  # when the request was last written
        self.heard = 0.0  # when the peer last sent anything
        self.failure: UpstreamError | None = None
        self.wakeup: asyncio.Future[None] | None = None
        self.sink: Exchange | None = None
        pool.calls.add(self)

    def __enter__(self) -> Self:
        return self

    def close(self) -> None:
        self.pool.calls.discard(self)
        if self.sink:
            self.sink.source = None
        if self.connection:
            self.connection.drop()
        self.sink = self.failure = None
        self.payload = b""

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.close()

    async def answer(self) -> None:
        """Wait until there is something to pass on: a stream's first bytes, or any other answer whole."""
        if self.failure:
            raise self.failure
        if connection := self.pool.take():
            await self._ask(connection)
            if not self.failure:
                return
            # The peer may have closed a pooled connection just as we wrote to it.
            if self.heard or self.failure.cause != Cause.CLOSED:
                raise self.failure
            self.failure = None
        try:
            fresh = await self.pool.connect()
        except UpstreamError as error:
            # If it has been written once, the request may be what took the peer down.
            raise (_closed() if connection else error) from None
        if self.failure or fresh.transport.is_closing():
            fresh.transport.abort()
            raise self.failure or _closed()
        if connection and self.single_use:
            self.pool.idle[fresh] = monotonic()
            raise UpstreamError(Cause.CONNECTION_LOST, "the connection was closed")
        await self._ask(fresh)
        if self.failure:
            raise self.failure

    async def more(self) -> None:
        """Wait for `body` to grow, or for the answer to end."""
        self.wanted = len(self.body) + 1
        await self._wait()

    async def whole(self) -> bytes:
        await self.answer()
        return self.body if self.complete else await self.rest()

    async def rest(self) -> bytes:
        """The whole answer of a call that has been sent."""
        pieces, size = [], 0
        while not self.complete:
            await self._wait_for_any()
            pieces.append(self.body)
            size, self.body = size + len(self.body), b""
            if size > _WHOLE_BYTES:
                raise UpstreamError(Cause.CLOSED, f"the answer exceeds {_WHOLE_BYTES} bytes")
        self.body = b"".join([*pieces, self.body])
        return self.body

    def rewrite_with(self, rewriter: Rewriter) -> None:
        """What has come, and all that follows."""
        self.body, self.rewriter = rewriter.rewrite(self.body, is_last=self.complete), rewriter

    def deliver(self, sink: Exchange) -> bool:
        """Pass the answer on if it is whole. If not, it is for `pipe`."""
        if self.streaming or not self.complete or sink.status:
            return False
        sink.upstream = self.pool.address
        sink.respond(self.status, self.body, crossing(self.headers, _NOT_RELAYED))
        return True

    async def pipe(self, sink: Exchange) -> None:
        """Pass the answer on as it comes, for the caller to end."""
        sink.upstream, headers = self.pool.address, crossing(self.headers, _NOT_RELAYED)
        first, self.body, self.payload = self.body, b"", b""
        self.sink, sink.source = sink, self
        if sink.tap and first:
            sink.tap.saw(first, self.heard)
        sink.begin(self.status, headers, first)
        await self._wait_for_any()

    def abort(self, failure: UpstreamError) -> None:
        if self.complete or self.failure:
            return
        self.failure = failure
        if self.connection:
            self.connection.drop()
        self.wake()

    def pause(self) -> None:
        if self.connection and not self.connection.transport.is_closing():
            self.connection.paused = True
            self.connection.transport.pause_reading()

    def resume(self) -> None:
        if self.connection:
            self.connection.resume()

    def _ask(self, connection: "Connection") -> asyncio.Future[None]:
        self.connection, self.wanted = connection, HELD_BYTES
        connection.call, connection.headers = self, self.headers
        self.wakeup = wakeup = connection.loop.create_future()
        self.sent = monotonic()
        if len(self.payload) <= _JOINED_BYTES:
            connection.transport.write(self.head + self.payload)
        else:
            connection.transport.writelines((self.head, self.payload))
        return wakeup

    async def _wait_for_any(self) -> None:
        self.wanted = 1
        await self._wait()

    async def _wait(self) -> None:
        while not (self.failure or self.complete or len(self.body) >= self.wanted):
            self.wakeup = asyncio.get_running_loop().create_future()
            await self.wakeup
        if self.failure:
            raise self.failure

    def wake(self) -> None:
        if self.wakeup and not self.wakeup.done():
            self.wakeup.set_result(None)


class Connection(BaseProtocol):
    """One connection. It serves one call at a time, and goes back to its pool after a whole answer."""

    __deletable__ = ("parser",)

    def __init__(self, pool: ConnectionPool) -> None:
        self.pool = pool
        self.call: Call | None = None
        self.loop = asyncio.get_running_loop()
        self.headers: Headers = {}
        self.parts: list[bytes] = []
        self.on_body = self.parts.append  # no Python frame for each token
        self.parser = httptools.HttpResponseParser(self)
        self.head_size = 0
        self.paused = self.ended = self.reusable = False

    def connection_lost(self, exc: Exception | None) -> None:
        self.pool.idle.pop(self, None)
        del self.parser  # it refers back to us
        if call := self.call:
            framed = b"content-length" in call.headers or b"transfer-encoding" in call.headers
            if call.status and not framed and exc is None:
                self._finish(call)
            else:
                call.abort(_closed())

    def data_received(self, data: bytes) -> None:
        call = self.call
        if call is None:
            self.transport.abort()
            return
        call.heard = now = monotonic()
        broken = False
        try:
            self.parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            broken = True
        if call.rewriter and (self.parts or self.ended):
            self._rewrite(call.rewriter)
        if parts := self.parts:
            piece = parts.pop() if len(parts) == 1 else b"".join(parts)
            parts.clear()
            self.head_size = 0
            if sink := call.sink:
                sink.write(piece)
                if tap := sink.tap:
                    tap.saw(piece, now)
            else:
                call.body += piece
                if len(call.body) >= call.wanted:
                    call.wake()
        else:  # the head, or trailers
            self.head_size += len(data)
            broken |= self.head_size > _HEAD_BYTES
        if self.ended and self.call:  # a rewriter may have hung up
            self.reusable &= not broken
            self._finish(call)
        elif broken:
            call.abort(UpstreamError(Cause.CLOSED, "the answer is not valid HTTP"))

    def _rewrite(self, rewriter: Rewriter) -> None:
        parts, self.head_size = self.parts, 0
        piece = rewriter.rewrite(parts.pop() if len(parts) == 1 else b"".join(parts), is_last=self.ended)
        parts.clear()
        if piece:
            parts.append(piece)

    def on_message_begin(self) -> None:
        if self.ended:
            raise ValueError("a second answer to one request")

    def on_header(self, name: bytes, value: bytes) -> None:
        headers, name = self.headers, name.lower()
        headers[name] = headers[name] + b", " + value if name in headers else value

    def on_headers_complete(self) -> None:
        call, status = self.call, self.parser.get_status_code()
        assert call
        if status < 200:
            call.headers.clear()
            return
        call.status, self.headers = status, {}  # trailers go there, and no further
        if call.headers.get(b"content-type", b"").startswith(b"text/event-stream"):
            call.streaming, call.wanted = True, 1

    def on_message_complete(self) -> None:
        if self.call and self.call.status:
            self.ended = True
            self.reusable = self.parser.should_keep_alive()

    def resume(self) -> None:
        if self.paused and not self.transport.is_closing():
            self.paused = False
            self.transport.resume_reading()

    def drop(self) -> None:
        """Hang up in mid-call, which is how an engine learns that the work is no longer wanted."""
        if call := self.call:
            call.connection = self.call = None
        self.transport.abort()

    def _finish(self, call: Call) -> None:
        call.complete, self.pool.last_answer = True, call.heard
        call.connection = self.call = None
        call.wake()
        # An answer that came before we had sent the whole request leaves the connection in doubt.
        if self.reusable and self.pool.idle_seconds > 0 and not self.transport.get_write_buffer_size():
            self.ended = self.reusable = False
            self.head_size = 0
            if self.paused:
                self.resume()
            self.pool.idle[self] = call.heard
        else:
            self.transport.abort()
