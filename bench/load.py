"""A cheap client that sends a bounded number of chat requests over keep-alive connections."""

import asyncio
import itertools
import json
import random
from collections.abc import Callable, Iterator
from typing import cast

import httptools

from bench.contenders import API_KEY, model_name, tenant_key
from bench.rig import HOST
from bench.upstream import MODEL, TOKEN

_LINE = 'The quick brown fox said "hello" to the lazy dog, and then it ran over the hill.\n'
_SERIAL = b"#" * 12
_DEADLINE = 120


def requests(size: int, *, tokens: int = 1, stream: bool = False) -> Iterator[bytes]:
    """Bodies of `size` bytes: one of 32 conversations of eight messages, and an ending that never repeats."""
    source = random.Random(size)
    templates = []
    for _ in range(32):
        text = _LINE * max(0, (size - 512) // 8 // (len(json.dumps(_LINE)) - 2))
        messages = [
            {"role": ("assistant", "user")[turn % 2], "content": text or "Hello"} for turn in range(8)
        ]
        messages[0] = {"role": "system", "content": f"{source.getrandbits(64):016x} {text}"}
        fields = {"model": MODEL, "stream": stream, "max_tokens": tokens, "messages": messages}
        messages[-1]["content"] += _SERIAL.decode().rjust(size - len(json.dumps(fields)), ".")
        body = json.dumps(fields)
        head = (
            f"POST /v1/chat/completions HTTP/1.1\r\nhost: {HOST}\r\nauthorization: Bearer {API_KEY}\r\n"
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        templates.append((head + body).encode().split(_SERIAL))
    for serial in itertools.count():
        yield (b"%012d" % serial).join(source.choice(templates))


def shared(source: Iterator[bytes], tenants: int, models: int) -> Iterator[bytes]:
    """The same requests, from so many tenants and for so many models. No length changes."""
    chance = random.Random(1)
    for request in source:
        keyed = request.replace(API_KEY.encode(), tenant_key(chance.randrange(tenants)).encode(), 1)
        named = f'"{model_name(chance.randrange(models))}"' if models else f'"{MODEL}"'
        yield keyed.replace(f'"{MODEL}"'.encode(), named.encode(), 1)


class Load:
    """Sends `count` requests, `connections` at a time. Each of `marks` is called at that many tokens."""

    def __init__(
        self, source: Iterator[bytes], count: int, marks: dict[int, Callable[[int], None]] | None = None
    ) -> None:
        self.pending = itertools.islice(source, count)
        self.answered = 0
        self.tokens = 0
        self._marks = sorted((marks or {}).items(), reverse=True)

    def received(self, tokens: int) -> None:
        self.tokens += tokens
        if self._marks and self.tokens >= self._marks[-1][0]:
            self._marks.pop()[1](self.tokens)

    async def run(self, port: int, connections: int) -> None:
        loop = asyncio.get_running_loop()
        clients = [
            (await loop.create_connection(lambda: _Client(self), HOST, port))[1] for _ in range(connections)
        ]
        for index, client in enumerate(clients, 1):
            client.send()
            if index % 50 == 0:
                await asyncio.sleep(0.02)  # thousands at once would overflow the listen queues
        await asyncio.wait([client.closed for client in clients], timeout=_DEADLINE)
        for client in clients:
            client.transport.abort()


class _Client(asyncio.Protocol):
    def __init__(self, load: Load) -> None:
        self.closed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._load = load
        self._parser = httptools.HttpResponseParser(self)
        self._tail = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set_result(None)

    def send(self) -> None:
        if request := next(self._load.pending, None):
            self.transport.write(request)
        else:
            self.transport.close()

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, part: bytes) -> None:
        part = self._tail + part  # a token may be cut between two reads
        self._tail = part[1 - len(TOKEN) :]
        self._load.received(part.count(TOKEN))

    def on_message_complete(self) -> None:
        self._load.answered += self._parser.get_status_code() == 200
        self.send()
