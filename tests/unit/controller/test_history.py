"""What the history records, and what `tandem rollback` makes of it."""

import pytest

from tandem.api import names
from tandem.plan import history
from tandem.plan.rollback import CannotRollBack, plan_rollback, undo_warning
from tests.support.planned_service import PlannedService
from tests.support.rendering import manifest


def seeded(number):
    return {"engine": {"args": [f"--seed={number}"]}}


def outline(service):
    return [(each.number, each.outcome, each.changes) for each in service.history]


def roll_back(service, number=None):
    rollback = plan_rollback(service.resource, service.history, number)
    service.spec, service.annotations = (
        rollback.resource["spec"],
        rollback.resource["metadata"]["annotations"],
    )
    service.edit("ready")
    return rollback.entry.number


def test_each_edit_has_an_entry_that_says_how_it_ended():
    service = PlannedService().edit("loading", **seeded(1)).edit("crashing", **seeded(2))
    service.edit("ready", **seeded(3)).edit("ready", router={"policy": "leastLoad"})

    assert outline(service) == [
        (1, "Completed", ()),
        (2, "Superseded", ("spec.engine.args",)),
        (3, "RolledBack", ("spec.engine.args",)),
        (4, "Completed", ("spec.engine.args",)),
        (5, "Completed", ("spec.router.policy",)),
    ]
    assert service.history[2].reason == "CrashLoop"
    assert all(each.started <= each.ended for each in service.history)


def test_scaling_is_no_entry_and_is_not_undone():
    service = PlannedService().edit("ready", **seeded(1)).edit("ready", decode={"replicas": 3})
    assert len(service.history) == 2

    assert roll_back(service) == 1
    assert service.status["decode"]["ready"] == 3


def test_a_rollback_skips_what_failed_and_restarts_nothing_that_still_runs():
    service = PlannedService()
    service.annotations[names.RESTART_ANNOTATION] = "once"
    running = service.edit("ready", **seeded(1)).engines
    service.edit("crashing", **seeded(2))
    service.annotations[names.RESTART_ANNOTATION] = "again"
    service.edit("crashing")

    assert roll_back(service) == 2
    assert (service.engines, service.reason("Ready")) == (running, "Ready")


def test_a_rollback_returns_to_the_version_that_the_spec_did_not_state():
    service = PlannedService()
    first, version = service.engines, service.status["engineVersion"]
    service.edit("ready", engine={"version": "0.35.0"})

    roll_back(service)

    assert (service.engines, service.status["engineVersion"]) == (first, version)


def test_a_spec_that_has_worked_is_not_held_as_a_canary_again():
    service = PlannedService(rollout={"canary": {"percent": 10}})
    service.edit("ready", rollout={}, **seeded(1))

    roll_back(service, 1)

    assert service.reason("Ready") == "Ready"


def test_the_history_is_bounded_and_keeps_the_last_spec_that_worked():
    service = PlannedService()
    for number in range(history.MAX_ENTRIES + 5):
        service.edit("crashing", **seeded(number))

    assert [each.number for each in service.history] == [1, *range(8, history.MAX_ENTRIES + 7)]
    assert roll_back(service) == 1


def test_large_specs_leave_room_in_a_config_map():
    service = PlannedService(expose={"apiKeySecret": {"name": "keys"}})
    for number in range(6):
        service.edit("ready", tenants=[{"name": f"{'t' * 50}{each}"} for each in range(number, 1500)])

    assert len(history.written(service.history)) < 2 * history.MAX_BYTES
    assert roll_back(service) == 6


def test_revisions_from_before_the_history_are_listed_with_what_is_known():
    service = PlannedService().edit("crashing", **seeded(1))
    service.history = []

    good, failed = service.wait(1).history

    assert (good.outcome, good.has_spec, good.revisions) == (
        "Completed",
        False,
        {"decode": service.status["decode"]["currentRevision"]},
    )
    assert good.image == f"vllm/vllm-openai:v{good.engine_version}"
    assert (failed.outcome, failed.has_spec) == ("RolledBack", True)
    with pytest.raises(CannotRollBack, match="was not recorded"):
        roll_back(service)


@pytest.mark.parametrize(("number", "words"), [(None, "no earlier spec"), (7, "no entry 7")])
def test_an_entry_that_is_not_there_is_refused(number, words):
    with pytest.raises(CannotRollBack, match=words):
        roll_back(PlannedService(), number)


@pytest.mark.parametrize("text", ["", "[", '{"format": 1, "entries": [1]}'])
def test_a_mangled_history_begins_again_and_a_later_one_is_not_touched(text):
    assert history.read({"data": {history.FILE: text}}) == []
    with pytest.raises(history.LaterFormat):
        history.read({"data": {history.FILE: '{"format": 2, "entries": {}}'}})


@pytest.mark.parametrize(
    ("metadata", "tool"),
    [
        ({"annotations": {"argocd.argoproj.io/tracking-id": "app"}}, "Argo CD"),
        ({"managedFields": [{"manager": "argocd-controller"}]}, "Argo CD"),
        ({"labels": {"kustomize.toolkit.fluxcd.io/name": "models"}}, "Flux"),
        ({"annotations": {"meta.helm.sh/release-name": "model"}}, "Helm"),
        ({"managedFields": [{"manager": "kubectl"}]}, None),
    ],
)
def test_the_tool_that_would_undo_a_rollback_is_named(metadata, tool):
    warning = undo_warning(manifest(metadata))

    assert (warning and warning.partition(" manages")[0]) == tool
