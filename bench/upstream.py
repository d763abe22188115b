"""Engines that cost almost nothing, so that the proxy in front of them sets the pace.

Each port is one engine. The next port serves the `/state` of a ready sidecar, for trials of the router alone.
A stream gets one event of about 220 bytes for each token, each in its own write.
As vLLM does, it adds token ids on request. As a sidecar does, it sends frames to a router that records.
"""

import argparse
import asyncio
import functools
import itertools
import re
import time
from collections import Counter
from typing import NamedTuple, cast

import httptools
import msgspec
import uvloop

from tandem.proxy import frames, header_names
from tandem.proxy.sidecar.resume import notes
from tandem.state import Capability, MemberState, Phase, PromptWork

MODEL = "bench"
SERVICE = "bench"
TOKEN = b'"content":" token"'
_TICK = 0.002
_LIFETIME = 900

_TOKEN_ID = 12345
BYTES_PER_TOKEN = 4  # of a request's body

_STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n%b\r\n"
_ID, _CREATED = b'"chatcmpl-b25cfbd3e2d8d987"', b"1700000000"
_EVENT_HEAD = b'data: {"id":%b,"object":"chat.completion.chunk","created":%b,"model":"bench",' % (
    _ID,
    _CREATED,
)
_CHOICE = b'"choices":[{"index":0,"delta":{%b},"logprobs":null,"finish_reason":null'
_OPENING = _EVENT_HEAD + _CHOICE % b'"role":"assistant","content":""' + b'}],"prompt_token_ids":%b}\n\n'
_EVENT = _EVENT_HEAD + _CHOICE % TOKEN + b',"token_ids":%b}]}\n\n'
_DONE = b"data: [DONE]\n\n"
_USAGE = _EVENT_HEAD + b'"choices":[],"usage":{"prompt_tokens":1,"total_tokens":2,"completion_tokens":1}}\n\n'
_ANSWER = (
    b'{"id":"chatcmpl-a837e2ee30bd006f","object":"chat.completion","created":1700000000,"model":"bench",'
    b'"choices":[{"index":0,"message":{"role":"assistant",%b},"finish_reason":"length"}],'
    b'"usage":{"prompt_tokens":1,"completion_tokens":1,"total_tokens":2},"kv_transfer_params":%%b}' % TOKEN
)
_BLOCKS = (
    b'{"do_remote_prefill":true,"do_remote_decode":false,"remote_block_ids":[[1,2,3]],"remote_engine_id":"e",'
    b'"remote_request_id":"r","remote_host":"127.0.0.1","remote_port":5600,"tp_size":1}'
)
_MODELS = b'{"object":"list","data":[{"id":"bench","object":"model"}],"served_model_name":"bench"}'
_METRICS = """vllm:num_requests_running{{engine="0"}} 0
vllm:num_requests_waiting{{engine="0"}} 0
vllm:generation_tokens_total{{engine="0"}} {requests}
vllm:nixl_bytes_transferred_count{{engine="0"}} {pulls}
vllm:nixl_bytes_transferred_sum{{engine="0"}} {pulls}e6
vllm:prompt_tokens_by_source_total{{engine="0",source="external_kv_transfer"}} {pulls}e4
vllm:cache_config_info{{block_size="16",engine="0"}} 1
"""
_STREAMED = re.compile(rb'"stream": ?true')
_WANTS_IDS = re.compile(rb'"return_token_ids": ?true')
_LIMIT = re.compile(rb'"max_(?:completion_)?tokens": ?(\d+)')


def _ok(body: bytes) -> bytes:
    return b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (
        len(body),
        body,
    )


class Stream(NamedTuple):
    """The bytes of an answer."""

    head: bytes
    first: bytes  # the opening event and the first token
    token: bytes
    end: bytes


@functools.cache
def _ids(count: int) -> bytes:
    return msgspec.json.encode([_TOKEN_ID] * count)


@functools.cache
def stream_of(prompt_tokens: int, *, has_ids: bool, is_recorded: bool, has_usage: bool = False) -> Stream:
    prompt, token = _ids(prompt_tokens), b"[%d]" % _TOKEN_ID
    opening, event = _OPENING % (prompt if has_ids else b"null"), _EVENT % (token if has_ids else b"null")
    header, pieces = b"", [opening + event, event, _USAGE + _DONE if has_usage else _DONE]
    if is_recorded:
        facts = {"id": _ID, "created": _CREATED, "prompt_ids": prompt}
        first = notes.Step(" token", [_TOKEN_ID], facts={name: msgspec.Raw(v) for name, v in facts.items()})
        written = (notes.write(first), notes.write(notes.Step(" token", [_TOKEN_ID])), frames.FINISHED)
        header, pieces = header_names.RECORD + b": 1\r\n", list(map(frames.frame, pieces, written))
    start, each, end = (b"%x\r\n%b\r\n" % (len(piece), piece) for piece in pieces)
    return Stream(_STREAM_HEAD % header, start, each, end + b"0\r\n\r\n")


class Pacer:
    """Spreads streams evenly over ticks, so that the same total rate gives the same bursts."""

    def __init__(self, rate: float) -> None:
        self._groups: list[set[Engine]] = [set() for _ in range(max(1, round(1 / rate / _TICK)))]
        self.next_group = itertools.cycle(self._groups).__next__

    async def run(self) -> None:
        due = time.monotonic()
        for group in itertools.islice(itertools.cycle(self._groups), int(_LIFETIME / _TICK)):
            now = time.monotonic()
            due = max(due + _TICK, now)  # never a burst to catch up
            await asyncio.sleep(due - now)
            for stream in list(group):
                stream.step()


class Engine(asyncio.Protocol):
    def __init__(self, pacer: Pacer, counts: Counter[str], state: bytes, *, prefill: bool) -> None:
        self._pacer = pacer
        self._counts = counts
        self._state = state
        self._prefill = prefill
        self._parser = httptools.HttpRequestParser(self)
        self._path = b""
        self._parts: list[bytes] = []
        self._group: set[Engine] = set()
        self._left = 0
        self._is_recorded = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._group.discard(self)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:  # sglang-router asks whether this is gRPC
            self._transport.close()

    def on_url(self, url: bytes) -> None:
        self._path += url

    def on_message_begin(self) -> None:
        self._is_recorded = False

    def on_header(self, name: bytes, value: bytes) -> None:
        self._is_recorded |= name == header_names.RECORD

    def on_body(self, part: bytes) -> None:
        self._parts.append(part)

    def on_message_complete(self) -> None:
        path, body, self._path, self._parts = self._path, b"".join(self._parts), b"", []
        if not body:
            self._transport.write(_ok(self._page(path)))
            return
        if path.endswith(b"/render"):  # vllm-router asks each engine for the tokens
            self._transport.write(_ok(b'{"token_ids":%b}' % self.token_ids(body)))
            return
        self._counts["requests"] += 1
        self._counts["pulls"] += b'"remote_request_id"' in body
        if _STREAMED.search(body):
            has_ids, tokens = bool(_WANTS_IDS.search(body)), self.prompt_tokens(body)
            stream = stream_of(
                tokens, has_ids=has_ids, is_recorded=self._is_recorded, has_usage=b'"include_usage"' in body
            )
            self.begin_stream(body, stream, int(limit[1]) if (limit := _LIMIT.search(body)) else 1)
        else:
            self._transport.write(_ok(_ANSWER % (_BLOCKS if self._prefill else b"null")))

    def token_ids(self, body: bytes) -> bytes:
        return _ids(len(body) // BYTES_PER_TOKEN)

    def prompt_tokens(self, body: bytes) -> int:
        return len(body) // BYTES_PER_TOKEN

    def begin_stream(self, body: bytes, stream: Stream, tokens: int) -> None:
        self._left = 1 if self._prefill else tokens
        self._stream, self._next = stream, stream.first
        self._transport.write(stream.head)
        self._group = self._pacer.next_group()
        self._group.add(self)

    def metrics(self) -> str:
        return _METRICS.format_map(self._counts)

    def _page(self, path: bytes) -> bytes:
        if path == b"/metrics":
            return self.metrics().encode()
        if path == b"/counts":
            return msgspec.json.encode(dict(self._counts))
        return self._state if path.startswith(b"/state") else _MODELS

    def step(self) -> None:
        if self._left:
            self._left -= 1
            self._transport.write(self._next)
            self._next = self._stream.token
        else:
            self._transport.write(self._stream.end)
            self._group.discard(self)


async def _listen(port: int, pacer: Pacer, *, prefill: bool) -> None:
    counts = Counter(requests=0, pulls=0)
    member = MemberState(
        service=SERVICE,
        pod=f"engine-{port}",
        engine="vllm",
        boot=str(port),
        phase=Phase.READY,
        capabilities=(Capability.RESUME,),
        prompts=PromptWork(timed_tokens=1e8, timed_seconds=1.0),  # about as fast as it answers
    )
    state = msgspec.json.encode(member)
    for each in (port, port + 1):
        await asyncio.get_running_loop().create_server(
            lambda: Engine(pacer, counts, state, prefill=prefill), "127.0.0.1", each, backlog=4096
        )


async def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--decode", type=int, nargs="+", required=True)
    cli.add_argument("--prefill", type=int, nargs="*", default=[])
    cli.add_argument("--rate", type=float, default=50, help="tokens a second for each stream")
    args = cli.parse_args()
    pacer = Pacer(args.rate)
    for port in (*args.prefill, *args.decode):
        await _listen(port, pacer, prefill=port in args.prefill)
    await pacer.run()


if __name__ == "__main__":
    uvloop.run(main())
