"""Every test here runs on the simulator and, marked `vllm`, on real vLLM, so that the two cannot drift.

Real engines take a minute to start, so the tests share one pair. An engine that a test ends is started
again for the next that needs it; those tests come last, which saves the wait.
"""

import zlib

import pytest

from tests.contract.engines import Real, Simulated, eventually


@pytest.fixture(
    scope="package",
    params=[pytest.param(Simulated, id="simulator"), pytest.param(Real, id="vllm", marks=pytest.mark.vllm)],
)
def pair(request):
    engines = [request.param(role) for role in ("kv_producer", "kv_consumer")]
    try:
        for engine in engines:
            engine.launch()
        yield engines
    finally:
        for engine in engines:
            engine.close()


def _ready(engine):
    engine.launch()
    engine.wait_until_up()
    eventually(engine.idle)
    return engine


@pytest.fixture
def prefill(pair):
    return _ready(pair[0])


@pytest.fixture
def decode(pair):
    return _ready(pair[1])


@pytest.fixture
def label(request):
    """Ten digits that are this test's own."""
    return f"{zlib.crc32(request.node.name.encode()):010}"
