"""Latency targets, on modelled engines in virtual time."""

import random
from itertools import groupby

import pytest

from bench.scaling.autoscaled import autoscaled
from bench.scaling.azure import Request
from bench.scaling.service import Hardware, PaperService
from tandem.cli.status import as_text
from tandem.plan.latency.advice import latency_report
from tandem.plan.latency.forecast import start_seconds
from tandem.plan.latency.misses import Misses
from tandem.plan.latency.profile import Profile
from tandem.plan.rollout.autoscale import policies
from tandem.render.revision import revision
from tandem.state import Targets
from tandem.validate.check import check
from tests.support.planned_service import PlannedService, stamp
from tests.support.rendering import manifest, service

TARGETS = Targets(first_token=1.0, per_token=0.03)
HARDWARE = Hardware(start_seconds=60)
ONE_EACH = {"prefill": 1, "decode": 1}


def traffic(seconds, rate, prompt=1000, answer=200):
    """`rate` may be a function of time."""
    chance, time, requests = random.Random(1), 0.0, []
    while time < seconds:
        sizes = (round(mean * chance.uniform(0.2, 1.8)) for mean in (prompt, answer))
        requests.append(Request(time, *sizes))
        time += chance.expovariate(rate(time) if callable(rate) else rate)
    return requests


def late_share(outcome, targets=TARGETS):
    half = len(outcome.per_token) // 2
    both = zip(outcome.first_tokens[half:], outcome.per_token[half:], strict=True)
    return sum(a <= targets.first_token and b <= targets.per_token for a, b in both) / half


def profiles(requests, sizes, targets=TARGETS, hardware=HARDWARE):
    seen = []

    def control(state, _):
        seen.append(Profile.of([state], targets))
        return sizes

    PaperService(requests, targets, hardware).run(sizes, control)
    return seen


def advice(requests, sizes=ONE_EACH, targets=TARGETS, hardware=HARDWARE, **spec):
    report = latency_report(
        profiles(requests, sizes, targets, hardware)[-1], service(**{"prefill": {}} | spec)
    )
    return "\n".join(report["advice"])


@pytest.mark.parametrize(
    ("prompt", "answer", "grown"),
    [(3000, 20, {"prefill": 4, "decode": 1}), (100, 600, {"prefill": 1, "decode": 4})],
)
def test_each_pool_grows_for_its_own_cause(prompt, answer, grown):
    outcome = autoscaled(traffic(1200, 6, prompt, answer), TARGETS, HARDWARE, ONE_EACH)
    assert late_share(outcome) >= 0.9
    for role, size in outcome.sizes[-1].items():
        assert grown[role] <= size <= 1.5 * grown[role]


def test_a_steady_load_does_not_flap():
    outcome = autoscaled(traffic(2400, 5), TARGETS, HARDWARE, {"prefill": 8, "decode": 8})
    changes = [sizes for sizes, _ in groupby(outcome.sizes[600:])]
    assert late_share(outcome) >= 0.9
    assert len(changes) <= 3 and sum(changes[-1].values()) <= 4


def test_replicas_are_started_ahead_of_a_ramp():
    requests = traffic(1500, lambda time: 2 + time / 100, prompt=100, answer=400)

    def size_at_the_end(start):
        return autoscaled(requests, TARGETS, Hardware(start_seconds=start), ONE_EACH).sizes[-1]["decode"]

    assert size_at_the_end(400) > size_at_the_end(1)


@pytest.mark.parametrize(
    ("targets", "name"), [(Targets(first_token=0.05), "firstToken"), (Targets(per_token=0.01), "perToken")]
)
def test_a_target_that_no_size_meets_is_said_to_be_so_and_scales_nothing(targets, name):
    requests = traffic(600, 2)
    assert {*map(str, autoscaled(requests, targets, HARDWARE, ONE_EACH).sizes)} == {str(ONE_EACH)}
    assert f"no number of replicas meets {name}" in advice(requests, targets=targets)
    misses = Misses(service(), (), 0)
    misses.observe(profiles(requests, ONE_EACH, targets)[-1], 0)
    (warning,) = misses.findings
    assert (warning.reason, name in warning.headline) == ("TargetUnreachable", True)


def test_a_stated_target_of_the_pool_wins():
    scale = {"max": 4}
    both = service(
        prefill={"autoscale": scale},
        decode={"autoscale": scale | {"targetRequests": 8}},
        targets={"firstToken": "2s"},
    )
    assert [policy.targets for policy in policies(both).values()] == [Targets(first_token=2), None]


@pytest.mark.parametrize(
    ("spec", "cure"),
    [
        ({}, "raise prefill.replicas"),
        ({"autoscale": {"max": 1}}, "raise prefill.autoscale.max"),
        ({"autoscale": {"max": 9}}, "it is being scaled"),
        ({"autoscale": {"max": 9, "targetTokens": 10**6}}, "remove prefill.autoscale.targetTokens"),
    ],
)
def test_the_advice_names_the_pool_its_size_and_the_field(spec, cure):
    said = advice(traffic(300, 7, answer=20), prefill=spec)
    assert "prompts queue on prefill: it needs about 2 replicas" in said and cure in said
    assert "decode" not in said


def test_the_size_that_is_advised_meets_the_target():
    requests = traffic(600, 6, prompt=100, answer=300)
    assert "decode's batches are too large: it needs about 2 replicas" in advice(requests)
    sizes = {"prefill": 1, "decode": 2}
    assert PaperService(requests, TARGETS, HARDWARE).run(sizes, lambda *_: sizes).share(TARGETS) >= 0.9


@pytest.mark.parametrize(("transfer", "is_said"), [(0.3, True), (0.001, False)])
def test_one_pool_is_advised_where_the_transfer_is_the_cost(transfer, is_said):
    said = advice(traffic(300, 1, prompt=500), hardware=Hardware(transfer_seconds=transfer))
    assert ("one pool would be faster than two" in said) == is_said


def test_the_parts_add_up_to_the_first_token_and_are_shown():
    requests = traffic(600, 4)
    report = latency_report(profiles(requests, ONE_EACH)[-1], service(prefill={}))
    parts = report["meanSeconds"]
    assert (parts["prefill"], parts["transfer"]) == pytest.approx((0.145, 0.04), rel=0.1)
    assert parts["queue"] + parts["prefill"] + parts["transfer"] == pytest.approx(
        parts["firstToken"], abs=0.001
    )
    empty = dict.fromkeys(("conditions", "pods", "pairs", "problems", "warnings"), ()) | {"pools": {}}
    found = dict.fromkeys(("name", "namespace", "model", "engine", "engineVersion", "url"), "") | empty
    assert all(word in as_text(found | {"latency": report}) for word in ("firstToken", "1s", "queue", "30ms"))


@pytest.mark.parametrize(("rate", "is_missed"), [(2, False), (5.4, True), (8, True)])
def test_a_steady_service_is_warned_of_once_at_most_even_right_at_its_target(rate, is_missed):
    misses, history = Misses(service(), (), 0), []
    for step, profile in enumerate(profiles(traffic(1800, rate, answer=20), ONE_EACH)[::5]):
        misses.observe(profile, 5 * step)
        history.append(misses.findings)
    assert [bool(findings) for findings, _ in groupby(history)] == [False, True][: 1 + is_missed]


def test_a_warning_outlives_the_operator_and_goes_once_the_target_has_long_been_met():
    own, good = service(targets={"firstToken": "1s"}), profiles(traffic(60, 2), ONE_EACH)[-1]
    first = Misses(own, (), 0)
    first.observe(profiles(traffic(120, 9, answer=20), ONE_EACH)[-1], 0)
    lines = [finding.line() for finding in first.findings]
    assert Misses(service(targets={"firstToken": "9s"}), lines, 0).findings == []

    second = Misses(own, lines, 0)
    second.observe(good, 800)
    assert second.findings == first.findings != []
    second.observe(good, 1000)
    assert second.findings == []


def test_a_start_is_timed_on_the_pod_that_was_quickest():
    def pod(role, seconds):
        ready = {"type": "Ready", "status": "True", "lastTransitionTime": stamp(1000 + seconds)}
        metadata = {"creationTimestamp": stamp(1000), "labels": {"tandem.dev/role": role}}
        return {"metadata": metadata, "status": {"conditions": [ready]}}

    assert start_seconds([pod("decode", 90_000), pod("decode", 240), pod("router", 2)], "decode") == 240


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"targets": {"firstToken": 0}}, "spec.targets.firstToken: must be above zero"),
        ({"targets": {"perToken": 50}}, "write a unit, as in 50ms"),
        ({"targets": {"perToken": "50ms"}, "router": {"replicas": 0}}, "is measured by routers"),
        (
            {"targets": {"firstToken": "1s"}, "model": {"uri": "hf://a/b", "task": "embed"}},
            "model.task is embed",
        ),
    ],
)
def test_a_target_that_cannot_be_meant_is_named(spec, words):
    checked = check(manifest(**spec))
    assert words in "\n".join(map(str, (*checked.errors, *checked.warnings)))


def test_targets_restart_no_engine_and_an_old_sidecar_is_named():
    assert revision(service(targets={"firstToken": "2s"}), "decode") == revision(service(), "decode")
    assert "too old to time its engine" in PlannedService(targets={"firstToken": "2s"}).warnings
