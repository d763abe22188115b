"""Whether a prompt goes to prefill, or decode computes it."""

import pytest

from tandem.proxy.router.scheduler import CHOSEN, DECODE_SOONER, schedule
from tandem.render.shared import settings
from tandem.state import Timings
from tests.support.rendering import service
from tests.support.scheduling import paired, record, report, text, timed


def pair(queued=0, streams=0, transfer=0.0, needs_prefill=False, **stated):
    (prefill,), (decode,) = paired(needs_prefill=needs_prefill)
    report(prefill, queued)
    report(decode, inflight=streams, timings=Timings(transfers=((1000.0, transfer),)))
    return timed([prefill, decode], **stated)


@pytest.mark.parametrize(
    ("state", "choice"),
    [
        ({"transfer": 60.0}, CHOSEN),  # idle
        ({"streams": 1, "transfer": 0.1}, CHOSEN),
        ({"streams": 1, "transfer": 2.0}, DECODE_SOONER),
        ({"queued": 5000}, DECODE_SOONER),
        ({"queued": 5000, "streams": 3}, DECODE_SOONER),
        ({"queued": 5000, "streams": 10}, CHOSEN),  # ten streams would each wait a second
        ({"queued": 20}, CHOSEN),  # within the error of the estimates
    ],
)
def test_a_prompt_of_a_second_goes_where_it_costs_least(state, choice):
    decision = schedule(pair(**state), text(1000))
    assert (decision.prefill_choice, decision.prefill is not None) == (choice, choice == CHOSEN)


@pytest.mark.parametrize(
    "rule",
    [{"min_prompt_tokens": 500}, {"always_hand_off": True}, {"policy": "leastLoad"}, {"needs_prefill": True}],
)
def test_nothing_is_weighed_where_the_user_or_the_engine_has_decided(rule):
    assert schedule(pair(queued=1_000_000, **rule), text(1000)).prefill_choice == CHOSEN


def test_a_turn_that_only_decode_has_cached_stays_there():
    snapshot, placed = pair(streams=8), text(10_000)
    assert schedule(snapshot, placed).prefill_choice == CHOSEN
    record(snapshot, placed, schedule(snapshot, placed, skip_prefill=True))
    snapshot.now = 60.0
    assert schedule(snapshot, placed).prefill_choice == DECODE_SOONER


def test_a_burst_is_shared_between_the_two_pools():
    snapshot, choices = pair(), []
    for name in range(12):
        record(snapshot, None, decision := schedule(snapshot, text(1000, name)))
        decision.decode.load = 0
        choices.append(decision.prefill_choice)
    assert (choices[0], choices.count(CHOSEN)) == (CHOSEN, 6)


@pytest.mark.parametrize(("transfer", "always"), [({}, False), ({"minPromptTokens": 0}, True)])
def test_a_stated_zero_means_every_prompt(transfer, always):
    assert settings(service(prefill={}, kv={"transfer": transfer})).always_hand_off is always
