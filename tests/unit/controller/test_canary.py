"""`rollout.canary`, pass by pass in virtual time."""

import math
import random
from collections import Counter

import pytest

from tandem.api import names
from tandem.kube.objects import name_of, role_of
from tandem.plan.rollout.canary import comparison
from tandem.state import CanaryTraffic, Latencies, SideTraffic
from tests.support.planned_service import PlannedService, node
from tests.support.rendering import errors

NEW_WEIGHTS = {"model": {"uri": "hf://org/model", "revision": "b"}}
NEW_FLAG = {"args": ["--seed=1"]}


def running(replicas=4, percent=10, duration=None, budget=None, **spec):
    canary = {"percent": percent} | ({"duration": duration} if duration else {})
    return PlannedService(decode={"replicas": replicas}, rollout={"canary": canary, **(budget or {})}, **spec)


def sides(service, role="decode"):
    """The replicas of the stable side and of the canary."""
    good = service.status[role]["currentRevision"]
    counts = Counter(good in name_of(pod) for pod in service.pods() if role_of(pod) == role)
    return counts[True], counts[False]


def record(service):
    return service.status["rollout"]["canary"]


def promote(service):
    service.annotations[names.PROMOTE_ANNOTATION] = record(service)["id"]
    return service.wait(1)


def latencies(seconds):
    logs = [math.log(each) for each in seconds]
    return Latencies(len(logs), sum(logs), sum(each * each for each in logs))


def side(requests, failed=0, first_token=0.2):
    return SideTraffic(requests, failed, latencies([first_token * 0.9, first_token * 1.1] * (requests // 2)))


def serve(service, stable, canary):
    service.traffic = CanaryTraffic(service.status["rollout"]["attempt"], stable, canary)
    return service.wait(0)


@pytest.mark.parametrize(
    ("replicas", "percent", "expected"),
    [
        (1, 10, (1, 1)),
        (4, 10, (4, 1)),
        (10, 10, (9, 1)),
        (10, 50, (5, 5)),
        (3, 99, (1, 3)),
        (20, 25, (15, 5)),
    ],
)
def test_each_side_has_the_replicas_for_its_share(replicas, percent, expected):
    service = running(replicas, percent).edit("ready", **NEW_WEIGHTS)

    assert sides(service) == expected
    assert (service.settings.canary.percent, record(service)["phase"]) == (percent, "Holding")


def test_it_holds_beyond_the_deadline_until_it_is_promoted():
    service = running().edit("ready", **NEW_WEIGHTS).wait(86_400)

    assert (service.reason("Ready"), service.reason("Reconciling"), service.reason()) == (
        "AwaitingPromotion",
        None,
        None,
    )
    assert "tandem promote qwen -n ns" in service.message()

    promote(service)

    assert (service.reason("Ready"), service.old_engines, service.settings.canary) == ("Ready", set(), None)
    assert service.posted.count("Promoted") == 1


def test_a_promotion_outlasts_its_annotation_and_serves_for_one_rollout_only():
    service = running().edit("ready", **NEW_WEIGHTS)
    service.new_pod_state = "loading"
    promote(service)
    given = service.annotations.pop(names.PROMOTE_ANNOTATION)
    service.edit("loading", rollout=service.spec["rollout"] | {"maxSurge": 2})
    assert (record(service)["phase"], service.settings.canary) == ("Promoted", None)

    service.annotations[names.PROMOTE_ANNOTATION] = given
    service.edit("ready", engine=NEW_FLAG)

    assert record(service)["phase"] == "Holding"


def test_a_first_start_has_no_canary():
    assert running().reason("Ready") == "Ready"


def test_no_pod_starts_before_the_routers_know_its_share():
    service = running()
    service.routers_read_settings = False
    assert sides(service.edit("ready", **NEW_WEIGHTS)) == (4, 0)

    service.routers_read_settings = True
    assert sides(service.wait(1)) == (4, 1)


def test_its_share_grows_with_its_replicas():
    service, seen = running(10, 50).edit("loading", **NEW_WEIGHTS), []
    while record(service)["phase"] == "Starting":
        service.turn("ready", service.new_engines)
        seen.append((service.settings.canary.percent, sum(sides(service))))

    assert seen == [(10, 11), (20, 11), (30, 11), (40, 11), (50, 10)]


def test_a_canary_that_never_starts_meets_the_deadline():
    service = running().edit("loading", **NEW_WEIGHTS).wait(2401)

    assert (service.failure, sides(service)) == ("DeadlineExceeded", (4, 0))


def test_scaling_goes_on_while_it_holds():
    service = running(1).edit("ready", **NEW_WEIGHTS)

    assert [sides(service.edit("ready", decode={"replicas": n})) for n in (2, 20, 3, 0, 1)] == [
        (2, 1),
        (18, 2),
        (3, 1),
        (0, 0),
        (1, 1),
    ]
    assert service.reason("Ready") == "AwaitingPromotion"


def test_a_stable_replica_is_kept_while_it_restarts_and_replaced_when_its_node_is_lost():
    service = running().edit("ready", **NEW_WEIGHTS)
    victim = min(service.old_engines)
    assert sides(service.turn("loading", [victim]).wait(600)) == (4, 1)

    service.places[victim] = "gone"
    service.nodes = [node("node"), node("gone", unready_since=service.now)]
    assert sides(service.turn("lost", [victim]).wait(120)) == (5, 1)


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (NEW_WEIGHTS, {"prefill": (2, 1), "decode": (4, 1)}),
        ({"prefill": {"replicas": 2} | NEW_FLAG}, {"prefill": (2, 1), "decode": (4, 0)}),
        ({"decode": {"replicas": 4} | NEW_FLAG}, {"prefill": (2, 0), "decode": (4, 1)}),
        ({"prefill": None}, {"prefill": (2, 0), "decode": (4, 1)}),
    ],
)
def test_only_the_changed_pools_are_split(edit, expected):
    service = running(prefill={"replicas": 2}).edit("ready", **edit)

    assert {role: sides(service, role) for role in expected} == expected
    assert set(service.settings.canary.revisions) == {role for role, (_, new) in expected.items() if new}
    assert service.reason("Ready") == "AwaitingPromotion"
    assert promote(service).reason("Ready") == "Ready"


def test_a_second_edit_replaces_the_canary_and_a_revert_removes_it():
    service = running()
    first = service.spec
    earlier = service.edit("ready", **NEW_WEIGHTS).new_engines

    assert sides(service.edit("ready", engine=NEW_FLAG)) == (4, 1)
    assert not earlier & service.engines

    service.spec = first
    assert (service.wait(1).engines, service.settings.canary) == (service.old_engines, None)


def test_on_a_full_cluster_it_takes_the_place_of_an_old_replica():
    service = running().edit("unschedulable", **NEW_WEIGHTS)
    assert sides(service) == (3, 1)

    service.turn("ready", service.new_engines).wait(600)
    assert (sides(service), service.reason("Ready")) == ((3, 1), "AwaitingPromotion")


@pytest.mark.parametrize(
    ("replicas", "budget"), [(1, {}), (1, {"maxUnavailable": 1}), (4, {"maxUnavailable": 0})]
)
def test_it_never_takes_the_last_old_replica_or_one_that_the_budget_keeps(replicas, budget):
    service = running(replicas, budget=budget).edit("unschedulable", **NEW_WEIGHTS).wait(86_400)

    assert (sides(service), service.reason()) == ((replicas, 1), "NoCapacity")
    assert "tandem promote" in service.message("Stalled")


def test_with_a_duration_a_sound_canary_goes_on():
    service = serve(running(duration="10m").edit("ready", **NEW_WEIGHTS), side(900, 3), side(100, 1, 0.25))
    assert (service.wait(590).reason("Reconciling"), record(service)["canary"]["requests"]) == ("Canary", 100)
    assert record(service)["stable"] == {"requests": 900, "errors": 3, "firstTokenSeconds": 0.199}

    assert (service.wait(20).reason("Ready"), service.old_engines) == ("Ready", set())


def test_errors_roll_it_back_at_once_and_latency_when_the_time_is_up():
    failing = serve(running(duration="10m").edit("ready", **NEW_WEIGHTS), side(200), side(10, 5))
    slow = serve(running(duration="10m").edit("ready", **NEW_WEIGHTS), side(900), side(100, 0, 0.8))
    assert (failing.failure, slow.failure) == ("CanaryFailed", None)
    assert "it failed 5 of 10 requests, and the old revision 0 of 200" in failing.message("Stalled")

    assert (slow.wait(600).failure, sides(slow)) == ("CanaryFailed", (4, 0))
    assert "its first token takes 796ms, and the old revision's 199ms" in slow.message("Stalled")


def test_a_failed_canary_gets_no_traffic_while_its_pods_wait_for_their_successors():
    service = running(10, duration="10m").edit("ready", **NEW_WEIGHTS)
    service.new_pod_state = "loading"
    serve(service, side(200), side(10, 5))

    assert (sides(service), service.settings.canary.percent) == ((10, 1), 0)


def test_without_auto_rollback_it_keeps_its_pods_and_loses_its_traffic():
    service = running(duration="10m", budget={"autoRollback": False}).edit("ready", **NEW_WEIGHTS)
    serve(service, side(200), side(10, 5)).wait(86_400)

    assert (service.reason(), sides(service), service.settings.canary.percent) == ("CanaryFailed", (4, 1), 0)


def test_without_a_duration_nothing_is_judged():
    service = serve(running().edit("ready", **NEW_WEIGHTS), side(200), side(20, 10)).wait(3600)

    assert (service.reason("Ready"), record(service)["canary"]["errors"]) == ("AwaitingPromotion", 10)


def test_too_little_traffic_is_no_verdict():
    service = serve(running(duration="10m").edit("ready", **NEW_WEIGHTS), side(100), side(10, 0, 9)).wait(
        86_400
    )
    assert (service.reason("Ready"), service.reason(), sides(service)) == ("TooLittleTraffic", None, (4, 1))

    service.traffic = None
    assert serve(service, side(2000), side(200)).reason("Ready") == "Ready"


def test_chance_alone_rolls_back_fewer_than_one_in_a_hundred():
    chance = random.Random(1)

    def noisy(count):
        failed = sum(chance.random() < 0.01 for _ in range(count))
        return SideTraffic(count, failed, latencies([chance.lognormvariate(0, 1.5) for _ in range(count)]))

    trials = [CanaryTraffic("", noisy(9 * count), noisy(count)) for count in (20, 100) * 200]
    assert sum(bool(comparison.more_errors(each) or comparison.slower(each)) for each in trials) < 4


def test_routers_are_summed_and_one_that_counts_for_another_attempt_is_left_out():
    reports = [CanaryTraffic(attempt, side(10, 1), side(2)) for attempt in "aab"]
    summed = comparison.total(reports, "a")

    assert (summed.stable.requests, summed.stable.errors, summed.canary.first_token.count) == (20, 2, 4)


@pytest.mark.parametrize(
    ("spec", "path"),
    [
        ({"rollout": {"canary": {"percent": 100}}}, "spec.rollout.canary.percent"),
        ({"rollout": {"canary": {}}}, "spec.rollout.canary.percent"),
        ({"rollout": {"canary": {"percent": 5, "duration": 0}}}, "spec.rollout.canary.duration"),
        ({"rollout": {"canary": {"percent": 5}}, "router": {"replicas": 0}}, "spec.rollout.canary"),
    ],
)
def test_a_canary_that_could_not_run_is_refused(spec, path):
    assert [str(each).partition(":")[0] for each in errors(**spec)] == [path]
