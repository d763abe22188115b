"""A router forgets what an engine's cache cannot still hold."""

import pytest
from msgspec.structs import replace

from tandem.engines.vllm.wire import read_metrics
from tests.support.scheduling import member, snapshot_of, text

SIZE = 16_000


class Cache:
    def __init__(self, state=None, **settings):
        self.pod = member(1, **{"cache_tokens": SIZE} | (state or {}))
        self.snapshot = snapshot_of([self.pod], **settings)
        self.write(0)

    def write(self, tokens):
        for step in [100] * (tokens // 100) or [0]:
            self.pod.state = replace(self.pod.state, written_tokens=self.pod.state.written_tokens + step)
            self.snapshot.decode.follow([self.pod], self.snapshot.settings)

    def send(self, placed):
        self.snapshot.decode.index.record(placed, "b1")

    def holds(self, placed):
        index = self.snapshot.decode.index
        assert index.cached_bytes(placed, "b1") == index.longest_bytes(placed)
        return index.longest_bytes(placed) == placed.size


def test_a_prompt_is_forgotten_once_the_cache_has_filled_anew_and_no_sooner():
    cache, once, again = Cache({"written_tokens": 10**9}), text(1000, "a"), text(1000, "b")
    cache.send(once)
    cache.send(again)
    cache.write(SIZE - 100)
    assert cache.holds(once)
    cache.send(again)
    cache.write(SIZE // 8)
    assert (cache.holds(once), cache.holds(again)) == (False, True)
    cache.send(once)
    assert cache.holds(once)


@pytest.mark.parametrize(
    "options", [{"state": {"cache_tokens": 0}}, {"state": {"offloaded_bytes": 1}}, {"external_cache": True}]
)
def test_nothing_is_forgotten_of_a_cache_whose_size_is_unknown_or_that_has_another_tier(options):
    cache, placed = Cache(**options), text(1000)
    cache.send(placed)
    cache.write(10 * SIZE)
    assert cache.holds(placed)


def test_vllms_cache_is_that_of_all_its_ranks_and_hits_write_nothing():
    page = b"""
vllm:cache_config_info{block_size="16",engine="0",kv_cache_size_tokens="None",num_gpu_blocks="100"} 1.0
vllm:cache_config_info{block_size="16",engine="1",kv_cache_size_tokens="3200",num_gpu_blocks="100"} 1.0
vllm:prompt_tokens_total{engine="0"} 900.0
vllm:prefix_cache_hits_total{engine="0"} 400.0
vllm:generation_tokens_total{engine="1"} 30.0
"""
    sample = read_metrics(page)
    assert (sample.cache_tokens, sample.written_tokens) == (4800, 530)
