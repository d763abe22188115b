"""Serves modelled engines on loopback, one for each port. `/counts` has an engine's cached tokens."""

import argparse
import asyncio
from collections import Counter

import uvloop

from bench import upstream
from bench.traces import model
from bench.traces.trace import BLOCK_TOKENS, read_blocks

_SECONDS_BETWEEN_EVENTS = 2.0  # an answer takes its time, but is not sent token by token
_UNUSED_PACER = upstream.Pacer(1)


class Connection(upstream.Engine):
    """Probes and pages are answered at once, as by the cheap engines."""

    def __init__(self, engine: model.Engine, counts: Counter[str]) -> None:
        super().__init__(_UNUSED_PACER, counts, b"", prefill=False)
        self._engine = engine

    def begin_stream(self, body: bytes, stream: upstream.Stream, tokens: int) -> None:
        loop = asyncio.get_running_loop()
        first, cached = self._engine.take(*read_blocks(body), loop.time())
        self._counts["cached_tokens"] += cached
        seconds = tokens * model.STEP_SECONDS
        self._transport.write(stream.head)
        loop.call_at(first, self._write, stream.first)
        for number in range(1, int(seconds / _SECONDS_BETWEEN_EVENTS)):
            loop.call_at(first + number * _SECONDS_BETWEEN_EVENTS, self._write, stream.token)
        loop.call_at(first + seconds, self._write, stream.end)

    def metrics(self) -> str:
        """With what vLLM says of its cache."""
        size = f'block_size="{BLOCK_TOKENS}",num_gpu_blocks="{model.BLOCKS}"'
        own = f'vllm:cache_config_info{{{size},engine="0"}} 1\n'
        written = f'vllm:prompt_tokens_total{{engine="0"}} {self._engine.written_tokens}\n'
        return super().metrics().partition("vllm:cache_config_info")[0] + own + written

    def token_ids(self, body: bytes) -> bytes:
        return b"[%b0]" % b"".join(b"%d," % block * BLOCK_TOKENS for block in read_blocks(body)[0])

    def prompt_tokens(self, body: bytes) -> int:
        return 1  # their ids play no part in routing

    def _write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)


async def _listen(port: int) -> None:
    engine, counts = model.Engine(), Counter(requests=0, pulls=0, cached_tokens=0)
    await asyncio.get_running_loop().create_server(lambda: Connection(engine, counts), "127.0.0.1", port)


async def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("ports", type=int, nargs="+")
    for port in cli.parse_args().ports:
        await _listen(port)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(main())
