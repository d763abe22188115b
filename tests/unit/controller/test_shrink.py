"""Which pod goes when a pool shrinks."""

from dataclasses import replace

import pytest

from tandem.kube.objects import name_of, role_of
from tandem.plan.observe.routers import PodUsage
from tandem.plan.observe.snapshot import Snapshot
from tandem.plan.rollout.count_pods import pool_revision
from tandem.plan.rollout.groups import Groups
from tandem.plan.rollout.shrink import DELETION_COST, deletion_cost, pods_to_remove
from tests.support.planned_service import START, PlannedService
from tests.support.rendering import IMAGE, manifest


def seen(planned, leaders, usage):
    reports = replace(planned.reports(), usage=dict(zip(leaders, usage, strict=True)))
    pods, children = planned.pods(), planned.children
    return replace(Snapshot.of(manifest(), IMAGE), now=START, pods=pods, children=children, reports=reports)


def removed(usage, count, ejected=None, **spec):
    planned = PlannedService(decode={"replicas": len(usage)}, **spec)
    pods = sorted(planned.engines)
    planned.ejected = {} if ejected is None else {pods[ejected]: "it fails"}
    (pool,) = (
        each for each in planned.children if each["kind"] == "Deployment" and role_of(each) == "decode"
    )
    wanted = pool | {"spec": pool["spec"] | {"replicas": count}}
    return sorted(pods.index(name_of(pod)) for pod in pods_to_remove(seen(planned, pods, usage), wanted, ()))


@pytest.mark.parametrize(
    ("usage", "count", "chosen"),
    [
        ([PodUsage(5), PodUsage(1), PodUsage(9), PodUsage(2)], 2, [1, 3]),
        ([PodUsage(0, 900), PodUsage(0, 10), PodUsage(1, 0)], 2, [1]),
        ([PodUsage()] * 3, 1, []),
        ([PodUsage(5), PodUsage(1)], 2, []),
        ([PodUsage(5), PodUsage(1)], 0, []),
    ],
)
def test_the_fewest_requests_go_first_and_then_the_emptiest_cache(usage, count, chosen):
    assert removed(usage, count) == chosen


def test_an_ejected_pod_goes_before_an_idle_one():
    assert removed([PodUsage(3), PodUsage(0)], 1, ejected=0) == [0]


def test_a_users_own_cost_is_left_alone():
    assert (
        removed(
            [PodUsage(3), PodUsage(0)], 1, podTemplate={"metadata": {"annotations": {DELETION_COST: "5"}}}
        )
        == []
    )


def test_a_later_choice_wins_and_fits_the_annotation():
    assert -(2**31) < int(deletion_cost(3_000_000_000)) < int(deletion_cost(START)) < 0


def test_of_replicas_on_several_nodes_the_busiest_are_kept():
    planned = PlannedService(decode={"replicas": 3, "parallelism": {"tensor": 2, "nodes": 2}})
    leaders = sorted(name for name in planned.engines if name.endswith("-0"))
    group = next(each for each in planned.children if each["kind"] == "StatefulSet")
    groups = Groups(seen(planned, leaders, [PodUsage(1), PodUsage(9), PodUsage(4)]), ())
    assert groups.preferred(pool_revision(group)) == [1, 2, 0]
