"""Choosing pods by predicted time."""

import random
import statistics
from collections import Counter

import pytest

from bench.traces import model, trace
from bench.traces.replay import Replay
from tandem.proxy.router import prediction
from tandem.proxy.router.scheduler import schedule
from tandem.state import PromptWork
from tests.support.scheduling import SPEED, member, paired, record, report, text, timed


def chosen(snapshot, count=20):
    return {schedule(snapshot, text(1000, name)).decode for name in range(count)}


def test_three_short_prompts_are_a_shorter_queue_than_one_long_one():
    long, short = member(1), member(2)
    report(long, queued=50_000, inflight=1)
    report(short, queued=300, inflight=3)
    assert chosen(timed([long, short])) == {short}


@pytest.mark.parametrize(("queued", "stays"), [(50_000, True), (150_000, False)])
def test_a_cached_prompt_waits_for_its_pod_up_to_ten_times_what_the_cache_saves(queued, stays):
    snapshot, placed = timed([member(n) for n in range(4)]), text(10_000)
    record(snapshot, placed, first := schedule(snapshot, placed))
    report(first.decode, queued)
    assert (schedule(snapshot, placed).decode is first.decode) == stays


def test_a_router_counts_what_it_has_sent_since_the_last_report_until_that_is_computed():
    pods = [member(n) for n in range(2)]
    snapshot, placed = timed(pods), text(10_000)
    record(snapshot, placed, first := schedule(snapshot, placed))
    first.decode.load = 0
    snapshot.now = 9.0
    assert first.decode not in chosen(snapshot)
    snapshot.now = 10.0
    assert chosen(snapshot) == set(pods)


def test_a_faster_gpu_gets_the_prompts_until_its_queue_makes_it_the_slower():
    slow, fast = member(1), member(2)
    report(fast, speed=3 * SPEED)
    assert chosen(timed([slow, fast])) == {fast}
    report(fast, queued=4000, speed=3 * SPEED)
    assert chosen(timed([slow, fast])) == {slow}


def test_a_new_pod_is_taken_to_be_like_its_pool():
    old, new = member(1), member(2, prompts=PromptWork())
    assert chosen(timed([old, new])) == {old, new}
    assert new.speed == pytest.approx(SPEED)


@pytest.mark.parametrize(
    "state", [{"inflight": 40}, {"inflight": 4, "slots": 4}, {"inflight": 9, "kv_usage": 0.9}]
)
def test_an_empty_queue_is_no_reason_to_go_where_the_answer_has_no_room(state):
    queued, full = member(1), member(2)
    report(queued, queued=5000, inflight=3)
    report(full, **state)
    assert chosen(timed([queued, full])) == {queued}


def test_routers_with_one_view_spread_over_the_idle_pods():
    pods = [member(n) for n in range(8)]
    for pod in pods[:4]:
        report(pod, queued=50_000)
    snapshot = timed(pods)
    counts = Counter(schedule(snapshot, text(1000, name)).decode for name in range(400))
    assert counts.keys() == set(pods[4:])
    assert max(counts.values()) < 140


def test_behind_a_prefill_pool_it_is_prefills_queue_that_counts():
    prefills, decodes = paired(2, 2)
    report(prefills[0], queued=50_000)
    report(decodes[0], queued=50_000)
    decisions = [schedule(timed(prefills + decodes), text(1000, name)) for name in range(20)]
    assert {each.prefill for each in decisions} == {prefills[1]}
    assert {each.decode for each in decisions} == set(decodes)


def test_least_load_still_counts_requests():
    long, short = member(1), member(2)
    report(long, queued=50_000, inflight=1)
    report(short, inflight=3)
    assert chosen(timed([long, short], policy="leastLoad")) == {long}


@pytest.mark.parametrize(
    "others", [None, PromptWork()], ids=["a sidecar of the first release", "nothing timed"]
)
def test_nothing_is_predicted_without_the_figures(others):
    first = PromptWork(0, 1000.0, 1.0) if others is None else PromptWork()
    assert prediction.learn_speeds([member(1, prompts=first), member(2, prompts=others)]) is None


def conversations(count):
    """Their lengths differ a hundredfold, and a third continue an earlier one."""
    source, made, blocks = random.Random(1), [], iter(range(1, 1 << 27))
    for number in range(count):
        start = source.choice(made[-100:]).hash_ids if made and source.random() < 1 / 3 else (0,)
        ids = (*start, *(next(blocks) for _ in range(min(int(source.lognormvariate(2.3, 1.1)) + 1, 150))))
        made.append(trace.Arrival(number * 280, len(ids) * trace.BLOCK_TOKENS, 100, ids))
    return made


@pytest.mark.parametrize("speeds", [[8000] * 8, [4000, 12_000] * 4], ids=["equal", "mixed"])
def test_uneven_prompts_get_their_first_token_sooner_than_by_counting_and_keep_their_hits(speeds):
    requests = conversations(800)
    counted, predicted = (
        Replay(speeds, predicts=each).run(trace.at_pace(requests, 1)) for each in (False, True)
    )
    before, after = (statistics.mean(each.first_token for each in run) for run in (counted, predicted))
    assert after < 0.8 * before  # in virtual time
    assert sum(each.cached_tokens for each in predicted) > 0.95 * model.pooled_hits(requests)
