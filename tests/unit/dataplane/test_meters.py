"""What routers and sidecars measure for latency targets."""

import pytest

from tandem.curves import seconds_at
from tandem.engines import routes
from tandem.proxy.request import Request
from tandem.proxy.router.traffic import TrafficMeter
from tandem.proxy.sidecar.timings import EngineTimer
from tandem.state import Targets

TARGETS = Targets(first_token=1.0, per_token=0.05)


@pytest.mark.parametrize(("size", "seconds"), [(1, 1.0), (10, 1.0), (15, 2.0), (20, 3.0), (500, 3.0)])
def test_a_curve_is_straight_between_its_points_and_flat_beyond(size, seconds):
    assert seconds_at([(10, 1.0), (20, 3.0)], size) == seconds


def test_a_steady_rate_is_read_rightly_and_fades_when_it_stops():
    meter = TrafficMeter(TARGETS, 0.0)
    for tenth in range(3000):
        meter.saw_prompt(100 if tenth % 2 else 900)
        meter.saw_stream(0.5 if tenth % 4 else 2.0, 30, 3.0)
        meter.fade(tenth / 10)
    seen = meter.report()
    rates = seen.requests_per_second, seen.prompt_tokens_per_second, seen.answer_tokens_per_second
    assert rates == pytest.approx((10, 5000, 300), rel=0.01)
    assert (seen.first_tokens_met / seen.streams, seen.per_token_met) == pytest.approx((0.75, 0), abs=0.01)
    assert [tokens for tokens, _ in seen.prompts] == [100, 900]
    meter.fade(4000)
    assert (round(meter.report().streams, 3), meter.report().prompts) == (0, ())


@pytest.mark.parametrize(
    ("status", "seconds", "streams", "met"),
    [(429, 0, 1, 0), (503, 3, 1, 0), (499, 5, 1, 0), (499, 0.1, 0, 0), (400, 0, 0, 0), (200, 0.1, 1, 1)],
)
def test_a_stream_with_no_token_is_a_miss_unless_its_client_was_the_cause(status, seconds, streams, met):
    meter = TrafficMeter(TARGETS, 0.0)
    meter.saw_end(Request(b"", routes.EMBEDDINGS, b"/", {}, 0.0), status, seconds)
    assert (meter.report().streams, meter.report().first_tokens_met) == (streams, met)


def test_only_a_prompt_that_found_no_queue_shows_its_own_time():
    timer = EngineTimer()
    timer.saw_prompt(1000, 0.5, 0.0, has_waited=False)
    timer.saw_prompt(1000, 9.5, 0.0, has_waited=True)
    seen = timer.report(0.0, is_for_targets=True)
    assert (seen.prompts, seen.first_token_seconds / seen.first_tokens) == (((1000, 0.5),), 5)


def test_a_stall_is_no_step_and_a_light_batch_is_remembered():
    timer, tokens, seconds = EngineTimer(), 0, 0.0
    for now, (batch, gap) in enumerate([(1, 0.02), *[(40, 0.05)] * 5000], 1):
        tokens, seconds = tokens + round(batch / gap), seconds + batch
        timer.follow_steps(batch, tokens, seconds, now)
    timer.follow_steps(40, tokens + 40, seconds + 40 * 30, 5002)
    assert timer.report(5002, is_for_targets=True).steps == ((1, 0.02), (40, 0.05))


def test_a_slow_transfer_is_forgotten_so_that_it_is_tried_again():
    timer = EngineTimer()
    timer.saw_transfer(1000, 9.0, 0.0)
    assert timer.report(200, is_for_targets=False).transfers == ((1000, 9.0),)
    assert timer.report(400, is_for_targets=False).transfers == ()
