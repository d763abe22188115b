"""A relay in front of the real API server, which records each call and can cut, freeze or refuse it."""

import asyncio
import base64
import ssl
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import aiohttp
import yaml
from aiohttp import web


class Call(NamedTuple):
    method: str
    url: str
    time: float


def refusal(status: int, **headers: str) -> web.Response:
    return web.json_response(
        {"kind": "Status", "code": status, "message": "refused"}, status=status, headers=headers
    )


def watch_error(status: int) -> web.Response:
    error = {"kind": "Status", "code": status, "message": "the watch cannot go on"}
    return web.json_response({"type": "ERROR", "object": error})


class Wiretap:
    def __init__(self, kubeconfig: Path) -> None:
        cluster = yaml.safe_load(kubeconfig.read_text())["clusters"][0]["cluster"]
        self._server = cluster["server"]
        self._tls = ssl.create_default_context(
            cadata=base64.b64decode(cluster["certificate-authority-data"]).decode()
        )
        self.calls: list[Call] = []
        self.is_down = False
        self.expired: set[str] = set()  # plurals whose next watch is told that its position is gone
        self.answer: Callable[[Call], web.Response | None] = lambda call: None  # in the API server's stead
        self.holds: Callable[[Call], bool] = lambda call: False  # a call waits for as long as this is true
        self.held: list[Call] = []
        self.is_frozen = False  # nothing passes either way, and no connection ends
        self._open: set[asyncio.Transport] = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()
        return self

    def __exit__(self, *_):
        self.cut()
        asyncio.run_coroutine_threadsafe(self._stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def writes(self, about: str = "") -> list[Call]:
        return [call for call in self.calls if call.method != "GET" and about in call.url]

    def mend(self) -> None:
        self.answer, self.holds = lambda call: None, lambda call: False
        self.is_down = self.is_frozen = False

    def cut(self) -> None:
        """Drop every connection, and each new one until `is_down` is cleared."""

        async def drop():
            self.is_down = True
            for transport in list(self._open):
                transport.abort()

        asyncio.run_coroutine_threadsafe(drop(), self._loop).result()

    async def _start(self):
        self._session = aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(), connector=aiohttp.TCPConnector(limit=0)
        )
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._relay)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    async def _stop(self):
        await self._runner.cleanup()
        await self._session.close()

    async def _relay(self, request):
        transport = request.transport
        if self.is_down:
            transport.abort()
            return web.Response(status=503)
        call = Call(request.method, request.raw_path, time.monotonic())
        if self.holds(call) or self.is_frozen:
            self.held.append(call)
            while self.holds(call) or self.is_frozen:  # cancelled if the caller hangs up
                await asyncio.sleep(0.05)
        self.calls.append(call)
        if (answer := self.answer(call)) is not None:
            return answer
        plural = request.path.rpartition("/")[2]
        if "watch" in request.query and plural in self.expired:
            self.expired.remove(plural)
            return watch_error(410)
        names = ("Authorization", "Content-Type", "Accept", "User-Agent")
        headers = {name: request.headers[name] for name in names if name in request.headers}
        self._open.add(transport)
        try:
            async with self._session.request(
                request.method,
                self._server + request.raw_path,
                headers=headers,
                data=await request.read() or None,
                ssl=self._tls,
            ) as answer:
                response = web.StreamResponse(status=answer.status)
                response.content_type = answer.content_type
                await response.prepare(request)
                async for chunk in answer.content.iter_any():
                    while self.is_frozen:
                        await asyncio.sleep(0.05)
                    await response.write(chunk)
                return response
        except aiohttp.ClientError:  # the API server is gone, or the caller
            transport.abort()
            return web.Response(status=503)
        finally:
            self._open.discard(transport)
