"""Conditions and Events from what pods and routers say."""

import copy

import pytest
from msgspec.structs import replace as changed

from tandem.plan.observe.routers import RouterReports
from tandem.state import Pair
from tests.support.status_scene import Outcome, at, broken, exited, member, pod, proven, router

PAIR = [pod("p1"), pod("d1"), pod("r1")]
SQUARE = [pod("p1"), pod("p2"), pod("d1"), pod("d2"), pod("r1")]
HEALTHY = (member("p1"), member("d1", proven("p1")))


def test_a_proven_pair_is_ready_and_says_so_once():
    first = Outcome(PAIR, *HEALTHY)
    second = Outcome(PAIR, *HEALTHY, after=first, now=9)

    assert {kind: first[kind][0] for kind in first.conditions} == dict.fromkeys(
        ("Available", "Ready", "KVTransfer"), "True"
    )
    assert first.message("KVTransfer") == "KV moved from p1 to d1: 64 tokens, 3.0 MB at 300.0 MB/s"
    assert [event.reason for event in first.events][-2:] == ["KVTransferProven", "Ready"]
    assert (second.status, second.events) == (first.status, [])


def test_a_renewed_proof_is_news_only_at_another_order_of_magnitude():
    first = Outcome(PAIR, *HEALTHY)

    assert Outcome(PAIR, member("p1"), member("d1", proven("p1", 0.03)), after=first).status == first.status
    assert "3.0 MB/s" in Outcome(PAIR, member("p1"), member("d1", proven("p1", 1)), after=first).message(
        "KVTransfer"
    )


@pytest.mark.parametrize(
    "pairs", [(), (Pair("p1", "p1", "trying"),), (changed(proven("p1"), boot="earlier"),)]
)
def test_a_pair_with_no_verdict_on_this_run_is_available_but_not_ready(pairs):
    outcome = Outcome(PAIR, member("p1"), member("d1", *pairs))

    assert outcome["KVTransfer"] == ("Unknown", "Proving")
    assert (outcome["Available"][0], outcome["Ready"][0], outcome["Reconciling"][0]) == (
        "True",
        "False",
        "True",
    )


def test_a_broken_pair_with_a_way_round_is_named_and_blocks_nothing():
    decodes = member("d1", proven("p1"), broken("p2")), member("d2", proven("p2"))

    outcome = Outcome(SQUARE, member("p1"), member("p2"), *decodes)

    assert (outcome["KVTransfer"], outcome["Ready"][0]) == (("True", "PairBroken"), "True")
    assert ("Warning", "PairBroken", "p2 -> d1: hand-off is broken: no KV moved") in outcome.events


def test_an_engine_with_only_broken_pairs_makes_the_transfer_false():
    decodes = member("d1", proven("p1"), broken("p2")), member("d2", proven("p1"))

    outcome = Outcome(SQUARE, member("p1"), member("p2"), *decodes)

    assert outcome["KVTransfer"] == outcome["Ready"] == ("False", "PairBroken")


def test_ready_waits_until_every_router_uses_every_engine():
    outcome = Outcome(PAIR, reports=RouterReports([router(*HEALTHY), router(HEALTHY[1])]))

    assert (outcome["Available"][0], outcome["Ready"][0]) == ("True", "False")
    assert outcome.message("Ready").startswith("p1: ready, but not yet in use")


def test_a_stall_is_reported_before_the_kubelet_knows_and_its_clock_is_no_news():
    def stalled(seconds, after):
        sick = member("d1", phase="stalled", detail=f"no progress for {seconds}s")
        return Outcome(PAIR, member("p1"), sick, after=after, now=seconds)

    first = stalled(30, Outcome(PAIR, *HEALTHY))

    assert first["Available"][0] == "False"
    assert first.conditions["Ready"]["lastTransitionTime"] == at(30)
    assert first.events == [
        ("Warning", "EngineStalled", "d1: engine stalled and is out of rotation: no progress for 30s")
    ]
    assert stalled(31, first).status == first.status


def test_old_pods_keep_a_service_from_ready_and_the_last_good_revision_in_status():
    before = Outcome([pod("d1", revision="old"), pod("r1")], target="old")

    outcome = Outcome([pod("d1", revision="old"), pod("r1")], after=before)

    assert outcome["Reconciling"] == ("True", "RollingOut")
    assert (outcome.status["decode"]["currentRevision"], outcome.status["decode"]["updated"]) == ("old", 0)


def test_a_loop_of_long_loads_is_a_crash_loop_though_the_kubelet_never_backs_off():
    running = {"running": {"startedAt": at(40)}}
    sick = pod("d1", False, restartCount=2, state=running, lastState=exited(1, 20, "ValueError: too long"))

    outcome = Outcome([sick])

    assert outcome["Stalled"] == ("True", "CrashLoop")
    assert "d1: engine keeps exiting with code 1: ValueError: too long" in outcome.message("Stalled")


def test_one_more_crash_of_an_engine_that_has_served_needs_nobody():
    running = {"running": {"startedAt": at(40)}}

    outcome = Outcome([pod("d1", False, since=40, restartCount=5, state=running, lastState=exited(1, 20))])

    assert outcome["Reconciling"] == ("True", "EngineExited")


def test_an_old_exit_is_not_blamed_for_new_trouble():
    running = {"running": {"startedAt": at(5)}}

    outcome = Outcome([pod("d1", False, since=40, restartCount=1, state=running, lastState=exited(1, 0))])

    assert outcome["Ready"] == ("False", "Starting")


def test_a_clean_exit_is_explained_by_the_sidecar():
    sick = pod("d1", False, restartCount=1, state=exited(0, 5))

    outcome = Outcome([sick], member("d1", phase="starting", detail="it answered 500: no kernel"))

    assert "it answered 500: no kernel" in outcome.message("Stalled")


def test_a_load_that_keeps_passing_its_timeout_names_the_field():
    sick = pod("d1", False, restartCount=2, lastState=exited(137, 5))

    outcome = Outcome([sick], member("d1", phase="starting", restarts=2, restart_cause="no token"))

    assert "raise spec.health.startupTimeout" in outcome.message("Stalled")


@pytest.mark.parametrize("back_off", ["", ": ErrImagePull: 401 Unauthorized"])
def test_a_pull_error_and_its_back_off_are_one_problem(back_off):
    def waiting(reason, message):
        return [pod("d1", False, state={"waiting": {"reason": reason, "message": message}})]

    first = Outcome(waiting("ErrImagePull", "401 Unauthorized"))
    second = Outcome(waiting("ImagePullBackOff", f'Back-off pulling image "img"{back_off}'), after=first)

    assert "cannot pull the engine image img: 401 Unauthorized" in first.message("Stalled")
    assert (second.status, second.events) == (first.status, [])


@pytest.mark.parametrize(("capacity_freeing", "kind"), [(False, "Stalled"), (True, "Reconciling")])
def test_no_capacity_needs_a_person_unless_pods_are_draining(capacity_freeing, kind):
    full = {
        "type": "PodScheduled",
        "status": "False",
        "reason": "Unschedulable",
        "message": "Insufficient gpu",
    }

    assert (
        Outcome([pod("d1", False, conditions=[full])], capacity_freeing=capacity_freeing)[kind][0] == "True"
    )


def test_a_restart_stays_on_record_and_is_not_told_again_after_the_routers_were_away():
    pods = [pod("d1", restartCount=1, lastState=exited(137, 0)), pod("r1")]
    healed = member("d1", restarts=1, restart_cause="no progress for 150s")
    first = Outcome(pods, healed)

    away = Outcome(pods, after=first)
    back = Outcome(pods, healed, after=away)

    line = "d1: engine restarted by its sidecar (restart 1): no progress for 150s"
    assert ("Warning", "EngineRestarted", line) in first.events
    assert (away.status["warnings"], away.events, back.events) == ([line], [], [])


def test_a_restart_that_the_first_release_recorded_stays_and_is_not_told_again():
    pods = [pod("d1", restartCount=1, lastState=exited(137, 0)), pod("r1")]
    healed = member("d1", restarts=1, restart_cause="no progress for 150s")
    released = Outcome(pods, healed)
    del released.status["restarts"]

    away = Outcome(pods, after=released)

    assert (away.status["warnings"], away.events) == (released.status["warnings"], [])
    assert Outcome(pods, healed, after=away).events == []


def test_another_warning_about_a_pod_is_not_taken_for_a_restart():
    pods = [pod("d1"), pod("r1")]
    cordoned = Outcome(pods, member("d1"))
    cordoned.status["warnings"] = ["d1: its node a is cordoned or about to go"]

    away = Outcome(pods, after=cordoned)

    assert not away.status.get("restarts")
    assert not away.status.get("warnings")


def test_a_proof_that_the_first_release_quoted_is_not_told_again():
    released = Outcome(PAIR, *HEALTHY)
    del released.status["kvProof"]

    upgraded = Outcome(PAIR, *HEALTHY, after=released, now=9)

    assert (upgraded.conditions, upgraded.events) == (released.conditions, [])


def test_history_and_proofs_do_not_depend_on_how_they_were_worded():
    pods = [pod("p1"), pod("d1", restartCount=1, lastState=exited(137, 0)), pod("r1")]
    first = Outcome(pods, member("p1"), member("d1", proven("p1"), restarts=1))
    first.status["restarts"][0]["message"] = first.status["warnings"][0] = "in other words"
    first.conditions["KVTransfer"]["message"] = "in other words"

    assert Outcome(pods, after=first).status["warnings"] == ["in other words"]
    renewed = Outcome(pods, member("p1"), member("d1", proven("p1", 0.03), restarts=1), after=first)
    assert renewed.message("KVTransfer").endswith("at 300.0 MB/s")


def test_fields_of_a_later_release_in_status_are_passed_over():
    first = Outcome(PAIR, *HEALTHY)
    expected = copy.deepcopy(first.status)
    first.status["later"] = first.status["decode"]["later"] = first.conditions["Ready"]["later"] = 1

    assert Outcome(PAIR, *HEALTHY, after=first).status == expected


def test_a_large_outage_makes_a_short_message():
    outcome = Outcome([pod(f"d{n}", False) for n in range(200)])

    assert outcome.message("Ready").splitlines()[8:] == ["and 192 more"]
