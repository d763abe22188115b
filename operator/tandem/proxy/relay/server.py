"""The listening side: reads requests within limits, and runs one handler at a time for each connection."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Final

import httptools

from tandem.proxy.relay.bodies import BodyBudget, Waiter
from tandem.proxy.relay.errors import HttpError
from tandem.proxy.relay.exchange import Exchange
from tandem.proxy.relay.headers import Headers, lines
from tandem.proxy.relay.limits import Limits
from tandem.proxy.relay.protocol import BaseProtocol

log = logging.getLogger(__name__)

_NEVER: Final = float("inf")
_PIPELINE_DEPTH: Final = 8
_MAX_HEADERS: Final = 256
_SMALL_CHUNKED: Final = 256 << 10  # beyond this, a body of unknown length counts as the largest
_LINGER: Final = 5.0  # closing on unread input resets the connection, and the client would lose our answer


class Server:
    """`accept` sees a request before its body is read, and `handle` after. Either may raise an HttpError."""

    def __init__(
        self,
        handle: Callable[[Exchange], Awaitable[None]],
        accept: Callable[[Exchange], None] = lambda _: None,
        report: Callable[[Exchange], None] = lambda _: None,
        limits: Limits | None = None,
    ) -> None:
        self.handle, self.accept, self.report = handle, accept, report
        self.limits = limits or Limits()
        self.connections: set[ServerConnection] = set()
        self.bodies = BodyBudget(self.limits)
        self.keep_alive = True

    async def listen(self, host: str, port: int) -> None:
        loop = asyncio.get_running_loop()
        self.listener = await loop.create_server(
            lambda: ServerConnection(self).as_protocol(), host or None, port, backlog=4096
        )

    def sweep(self, now: float) -> None:
        """Enforce the deadlines. One pass now and then costs less than a timer for each request."""
        for connection in [c for c in self.connections if min(c.deadline, c.unread_deadline) < now]:
            connection.expire(now)
        for connection in self.connections:
            if connection.current:
                connection.current.keep_open(now)

    @property
    def busy(self) -> bool:
        return any(connection.busy for connection in self.connections)

    def interrupt(self, error: HttpError) -> None:
        for connection in self.connections:
            connection.interrupt(error)


class ServerConnection(BaseProtocol):
    __deletable__ = ("parser",)

    def __init__(self, server: Server) -> None:
        self.server = server
        self.limits = server.limits
        self.parser = httptools.HttpRequestParser(self)
        self.reading: Exchange | None = None
        self.queue: deque[Exchange] = deque()
        self.current: Exchange | None = None
        self.wakeup: asyncio.Future[None] | None = None
        self.interruption: HttpError | None = None
        self.waiter: Waiter | None = None  # set while the body that is being read waits for memory
        self.deadline = monotonic() + self.limits.idle_seconds
        self.unread_deadline = _NEVER
        self.target = b""
        self.headers: Headers = {}
        self.unparsed = 0  # bytes read since the parser last began a request, ended a head or gave body bytes
        self.first_read = self.last_read = 0  # the sizes of the read that began this request, and the latest
        self.repeats = 0  # headers whose name had come before
        self.owes_continue = self.done_reading = self.throttled = False

    @property
    def busy(self) -> bool:
        return bool(self.current or self.queue or self.reading or self.transport.get_write_buffer_size())

    # The transport's callbacks.

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self.server.connections.add(self)
        self.loop = asyncio.get_running_loop()
        self.task = self.loop.create_task(self._serve())
        if len(self.server.connections) > self.limits.connections:
            self._reject(HttpError(503, "too_many_connections", "Too many connections."))

    def connection_lost(self, exc: Exception | None) -> None:
        self.server.connections.discard(self)
        self._forget_unanswered()
        self.interruption = None
        self.task.cancel()
        del self.parser  # it refers back to us, and the collector would keep the buffers for long

    def data_received(self, data: bytes) -> None:
        while not self.done_reading:
            self.last_read = len(data)
            self.unparsed += self.last_read
            try:
                self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as upgrade:
                data = self._decline_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserError as error:  # also after a callback has rejected the request
                self._reject(HttpError(400, "bad_request", f"The request is not valid HTTP: {error}."))
            else:
                # The parser collects a header in silence, however long it is.
                if self.unparsed > self.limits.head_bytes:
                    self._reject(self._head_too_large())
                elif self.reading and self.reading.body and not (self.current or self.waiter):
                    self._extend_deadline(len(data))
                return

    def pause_writing(self) -> None:
        self.unread_deadline = monotonic() + self.limits.unread_seconds
        if self.current and self.current.source:
            self.current.source.pause()

    def resume_writing(self) -> None:
        self.unread_deadline = _NEVER
        if self.current and self.current.source:
            self.current.source.resume()
        self._wake()

    # The parser's callbacks.

    def on_message_begin(self) -> None:
        self.reading = exchange = Exchange(self.transport, self.server.bodies)
        self.target, self.headers, self.first_read = b"", exchange.headers, self.last_read
        self.unparsed = self.repeats = 0
        if not self.current:
            self.deadline = exchange.arrived + self.limits.head_seconds

    def on_url(self, part: bytes) -> None:
        self.target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if name in self.headers:
            self.headers[name] += b", " + value
            self.repeats += 1
        else:
            self.headers[name] = value

    def on_headers_complete(self) -> None:
        try:
            self._check_head()
        except HttpError as error:
            self._stop_parsing(error.with_traceback(None))

    def on_body(self, part: bytes) -> None:
        exchange, limits = self.reading, self.limits
        assert exchange
        body, self.unparsed = exchange.body, 0
        size = len(body) + len(part)
        if size > limits.body_bytes:
            self._stop_parsing(self._body_too_large())
        if size * limits.body_copies > exchange.held:
            self._keep_unannounced(exchange, size)
        body += part

    def on_message_complete(self) -> None:
        exchange = self.reading
        if exchange and not self.parser.should_upgrade():
            self.done_reading = not exchange.keep_alive
            self._enqueue(exchange)
            exchange.hold(len(exchange.body) * self.limits.body_copies)

    # Memory for the body.

    def _reserve(self, exchange: Exchange, size: int) -> None:
        needed = size * self.limits.body_copies
        if self.server.bodies.admits(needed - exchange.held):
            exchange.hold(needed)
            return
        self.waiter = Waiter(needed, self._resume_body)
        self.server.bodies.waiting.append(self.waiter)
        self.transport.pause_reading()
        if not self.current:
            self.deadline = monotonic() + self.limits.memory_seconds

    def _keep_unannounced(self, exchange: Exchange, size: int) -> None:
        """A chunked body, or what came in one read with the head of a body that has to wait."""
        needed = size * self.limits.body_copies
        if not self.server.bodies.can_keep(needed - exchange.held):
            self._stop_parsing(_buffers_full())
        exchange.hold(needed)
        if size > _SMALL_CHUNKED and not self.waiter:
            self._reserve(exchange, self.limits.body_bytes)

    def _resume_body(self) -> None:
        assert self.waiter and self.reading
        size, self.waiter = self.waiter.size, None
        self.reading.hold(size)
        self._resume_reading()
        self._expect_body()

    def _stop_waiting(self) -> None:
        if self.waiter:
            bodies = self.server.bodies
            bodies.waiting.remove(self.waiter)
            self.waiter = None
            self._resume_reading()
            bodies.resume_waiters()

    def _resume_reading(self) -> None:
        if not (self.throttled or self.waiter or self.transport.is_closing()):
            self.transport.resume_reading()

    def _extend_deadline(self, size: int) -> None:
        limits = self.limits
        rate = limits.contended_body_rate if self.server.bodies.waiting else limits.body_rate
        self.deadline = min(self.deadline + size / rate, monotonic() + limits.body_seconds)

    # Reading.

    def _stop_parsing(self, error: HttpError) -> None:
        """From a callback of the parser, which only an exception stops, and which does not pass that on."""
        self._reject(error)
        raise ValueError(error.code)

    def _check_head(self) -> None:
        exchange, parser = self.reading, self.parser
        assert exchange
        exchange.method, most = parser.get_method(), self.limits.head_bytes
        if self.first_read + self.unparsed > most and len(lines(exchange.headers) + self.target) > most:
            raise self._head_too_large()
        if len(exchange.headers) + self.repeats > _MAX_HEADERS:
            raise HttpError(431, "headers_too_large", f"There are more than {_MAX_HEADERS} headers.")
        self.headers, self.unparsed = {}, 0  # trailers go there, and no further
        if parser.should_upgrade():
            return
        target = self.target if self.target.startswith(b"/") else _origin_form(self.target)
        exchange.path, _, exchange.query = target.partition(b"?")
        exchange.keep_alive = parser.should_keep_alive()
        # Only HTTP/1.1 stays open unasked, and the parser is slow to name the version.
        has_asked = b"connection" in exchange.headers or b"proxy-connection" in exchange.headers
        exchange.is_http11 = (exchange.keep_alive and not has_asked) or parser.get_http_version() == "1.1"
        self.server.accept(exchange)
        if size := self._check_framing(exchange):
            self._reserve(exchange, size)
        self._expect_body()

    def _expect_body(self) -> None:
        if not (self.current or self.waiter):
            self.deadline = monotonic() + self.limits.body_seconds
            if self.owes_continue and not self.queue:
                self._send_continue()

    def _check_framing(self, exchange: Exchange) -> int:
        """Returns the body's size, or 0 if that is not known."""
        headers = exchange.headers
        size = int(headers.get(b"content-length", 0))
        if exchange.is_http11 and b"host" not in headers:
            raise HttpError(400, "bad_request", "An HTTP/1.1 request needs a Host header.")
        if (coding := headers.get(b"transfer-encoding")) is not None:
            if coding.strip().lower() != b"chunked" or not exchange.is_http11:
                raise HttpError(400, "bad_request", "Transfer-Encoding must be chunked, over HTTP/1.1.")
        elif size > self.limits.body_bytes:
            raise self._body_too_large()
        if (expect := headers.get(b"expect")) and exchange.is_http11:
            if expect.strip().lower() != b"100-continue":
                raise HttpError(417, "bad_request", "Expect must be 100-continue.")
            self.owes_continue = True
        return size

    def _send_continue(self) -> None:
        self.owes_continue = False
        if not self.transport.is_closing():
            self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _decline_upgrade(self) -> bytes:
        """Returns the head without `Upgrade`, to be parsed again.

        Java and `curl --http2` offer h2c, and the parser skips the body of such a request.
        """
        exchange = self.reading
        assert exchange
        if exchange.headers.pop(b"upgrade", None) is None:
            self._reject(HttpError(405, "method_not_allowed", "CONNECT is not served."))
        version = self.parser.get_http_version().encode()
        self.parser = httptools.HttpRequestParser(self)
        return b"%b %b HTTP/%b\r\n%b\r\n" % (exchange.method, self.target, version, lines(exchange.headers))

    def _head_too_large(self) -> HttpError:
        return HttpError(431, "headers_too_large", f"The headers exceed {self.limits.head_bytes} bytes.")

    def _body_too_large(self) -> HttpError:
        message = f"The body exceeds {self.limits.body_bytes} bytes (router.maxRequestSize)."
        return HttpError(413, "request_too_large", message)

    def _reject(self, error: HttpError) -> None:
        """Answer in its turn the request that is being read, and read no more."""
        if self.done_reading:
            return
        exchange = self.reading or Exchange(self.transport, self.server.bodies)
        exchange.error, exchange.keep_alive = error, False
        self.done_reading = True
        self._enqueue(exchange)
        exchange.release_body()

    def _forget_unanswered(self) -> None:
        self._stop_waiting()
        for exchange in (*self.queue, self.reading):
            if exchange:
                exchange.release_body()
        self.done_reading, self.reading = True, None
        self.queue.clear()

    def _enqueue(self, exchange: Exchange) -> None:
        self._stop_waiting()
        self.reading = None
        self.owes_continue = False
        self.queue.append(exchange)
        if len(self.queue) > _PIPELINE_DEPTH and not self.throttled:
            self.throttled = True
            self.transport.pause_reading()
        self._wake()

    # Answering.

    def _wake(self) -> None:
        if self.wakeup and not self.wakeup.done():
            self.wakeup.set_result(None)

    async def _serve(self) -> None:
        while True:
            while not self.queue or self.unread_deadline != _NEVER:
                self.wakeup = self.loop.create_future()
                await self.wakeup
            self.current = exchange = self.queue.popleft()
            self.deadline = monotonic() + self.limits.request_seconds
            exchange.keep_alive &= self.server.keep_alive
            try:
                if exchange.error:
                    raise exchange.error
                await self.server.handle(exchange)
            except HttpError as error:
                error.__context__ = None  # like its own traceback, that holds the body in a cycle
                exchange.fail(error.with_traceback(None))
            except asyncio.CancelledError:
                if not self.interruption:
                    return  # a cancelled task would keep its traceback, and so the body
                self.task.uncancel()
                exchange.fail(self.interruption)
            except Exception:
                log.exception("request %s failed", exchange.id.decode())
                exchange.fail(HttpError(500, "internal_error", "Tandem failed; its log has the cause."))
            finally:
                self.current = self.interruption = None
                if exchange.held:
                    exchange.release_body()
                self.server.report(exchange)
                exchange.context = exchange.tap = None  # an idle connection keeps its last exchange
            if not exchange.keep_alive or self.transport.is_closing():
                self._hang_up(linger=exchange.error is not None or not self.done_reading)
                return
            self._await_next()

    def _await_next(self) -> None:
        wait = self.limits.body_seconds if self.reading else self.limits.idle_seconds
        self.deadline = monotonic() + wait
        if not self.queue:
            if self.owes_continue and not self.waiter:
                self._send_continue()
            if self.throttled:
                self.throttled = False
                self._resume_reading()

    def _hang_up(self, *, linger: bool) -> None:
        self._forget_unanswered()
        self.deadline = monotonic() + _LINGER
        if not linger:
            self.transport.close()
        elif not self.transport.is_closing():
            self.transport.resume_reading()
            self.transport.write_eof()

    def interrupt(self, error: HttpError) -> None:
        if self.current and not self.interruption:
            self.interruption = error
            self.task.cancel()

    def expire(self, now: float) -> None:
        if self.unread_deadline < now:
            self.transport.abort()
        elif self.current:
            message = f"No whole answer within {self.limits.request_seconds:g}s (router.requestTimeout)."
            self.interrupt(HttpError(504, "request_timeout", message))
        elif self.waiter:
            self._reject(_buffers_full())
        elif self.reading:
            self._reject(HttpError(408, "slow_request", "The request arrived too slowly."))
        elif not self.queue:
            self.unread_deadline = min(self.unread_deadline, now + self.limits.unread_seconds)
            self.transport.close()


def _buffers_full() -> HttpError:
    return HttpError(503, "buffers_full", "Too many large requests are being served at once.")


def _origin_form(target: bytes) -> bytes:
    return b"/" + target.partition(b"://")[2].partition(b"/")[2]
