"""A relay in front of the real API server, which records each call and can cut the line."""

import asyncio
import base64
import ssl
import threading
from pathlib import Path
from typing import NamedTuple

import aiohttp
import yaml
from aiohttp import web


class Call(NamedTuple):
    method: str
    url: str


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

    def cut(self) -> None:
        """Drop every connection, and each new one until `is_down` is cleared."""

        async def drop():
            self.is_down = True
            for transport in list(self._open):
                transport.abort()

        asyncio.run_coroutine_threadsafe(drop(), self._loop).result()

    async def _start(self):
        self._session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout())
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
        self.calls.append(Call(request.method, request.raw_path))
        plural = request.path.rpartition("/")[2]
        if "watch" in request.query and plural in self.expired:
            self.expired.remove(plural)
            gone = {"kind": "Status", "code": 410, "reason": "Expired", "message": "too old resource version"}
            return web.json_response({"type": "ERROR", "object": gone})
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
                    await response.write(chunk)
                return response
        finally:
            self._open.discard(transport)
