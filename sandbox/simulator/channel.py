"""The path between two engines' KV caches: a real socket that carries one line of JSON each way."""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable
from typing import Any

from sandbox.simulator.core import PullError
from sandbox.simulator.faults import Faults

Message = dict[str, Any]


async def listen(
    faults: Faults, host: str | None, port: int, reply: Callable[[Message], Awaitable[Message]]
) -> asyncio.Server:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
            message = json.loads(await reader.readline())
            await faults.thawed()
            writer.write(json.dumps(await reply(message)).encode() + b"\n")

    return await asyncio.start_server(answer, host, port, backlog=1024)


async def call(faults: Faults, host: Any, port: Any, message: Message) -> Message:
    peer = {host, f"{host}:{port}"}
    await faults.until(lambda: peer.isdisjoint(faults.hanging_peers))
    if not peer.isdisjoint(faults.failing_peers) or not (host and port):
        raise PullError(f"no path to {host}:{port}")
    try:
        reader, writer = await asyncio.open_connection(host, port)
        with contextlib.closing(writer):
            writer.write(json.dumps(message).encode() + b"\n")
            reply: Message = json.loads(await reader.readline())
    except (OSError, ValueError) as error:
        raise PullError(f"{host}:{port}: {error}") from None
    if "error" in reply:
        raise PullError(reply["error"])
    return reply
