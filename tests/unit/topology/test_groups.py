"""Replicas on several nodes: when each is made, how it is counted, and how a restart goes round."""

import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tandem.plan.observe import replicas
from tandem.plan.observe.snapshot import Snapshot
from tandem.plan.rollout.children import plan_children
from tandem.plan.rollout.groups import MAX_PENDING_GANGS
from tandem.proxy.sidecar.multinode.membership import GroupMembership, follow, lead
from tandem.state import Node
from tests.support.rendering import IMAGE, children, manifest, pods_of, service

POOL = {"replicas": 2, "parallelism": {"tensor": 2, "nodes": 2}}


def groups(objects):
    return [each for each in objects if each["kind"] == "StatefulSet"]


def turn(group):
    return group["metadata"]["labels"]["tandem.dev/role"], group["metadata"]["name"][-1]


def running(objects):
    ready = {"conditions": [{"type": "Ready", "status": "True"}]}
    return [pod | {"spec": {"nodeName": "n"}, "status": ready} for pod in pods_of(groups(objects))]


def paced(made, pods, **spec):
    """The groups that there are after one more plan."""
    snapshot = Snapshot.of(manifest({"namespace": "ns", "uid": "u"}, **spec), IMAGE)
    plan = plan_children(dataclasses.replace(snapshot, children=made, pods=pods))
    return made + groups(write.wanted for write in plan.writes if write.live is None)


def test_groups_are_made_one_at_a_time_and_the_pools_take_turns():
    spec, made, order = {"prefill": POOL, "decode": POOL}, [], []
    for _ in range(5):
        before, made = made, paced(made, running(made), **spec)
        order += [turn(group) for group in made if group not in before]
        assert paced(made, running(made)[1:], **spec) == made

    assert order == [("decode", "0"), ("prefill", "0"), ("decode", "1"), ("prefill", "1")]


@pytest.mark.parametrize("gang", ["volcano", "kueue"])
def test_a_gang_scheduler_is_given_every_group_at_once(gang):
    assert len(paced([], [], decode=POOL, scheduling={"gang": gang, "queue": "llm"})) == 2


@pytest.mark.parametrize(("scheduling", "most"), [({}, 1), ({"gang": "volcano"}, MAX_PENDING_GANGS)])
def test_an_absurd_count_renders_only_the_groups_that_can_start(scheduling, most):
    """Rendering two billion would never end."""
    spec = {"decode": POOL | {"replicas": 2_000_000_000}, "scheduling": scheduling}

    made = paced([], [], **spec)

    assert len(made) == len(paced(made, [], **spec)) == most
    assert len(paced(made, running(made), **spec)) == 2 * most


def test_a_group_counts_once_and_not_while_it_loses_a_pod():
    made = children(service(decode=POOL))
    pods = running(made)
    assert list(replicas.desired(made).values()) == list(replicas.ready(pods).values()) == [2]

    pods[1]["metadata"]["deletionTimestamp"] = "2030-01-01T00:00:00Z"
    assert list(replicas.ready(pods).values()) == [1]


class Group:
    """Three sidecars and their kubelets, which act in any order."""

    def __init__(self):
        self.ties = [GroupMembership(f"{rank}.0") for rank in range(3)]
        self.restarts = [0, 0, 0]

    def node(self, rank):
        ties = self.ties[rank]
        return Node("group", rank, ties.run, ties.peers.get(0, ""), bool(ties.over))

    def restart(self, rank):
        self.restarts[rank] += 1
        self.ties[rank] = GroupMembership(f"{rank}.{self.restarts[rank]}")

    def step(self, rank):
        ties = self.ties[rank]
        if ties.over:
            self.restart(rank)
        else:
            self.ties[rank] = follow(ties, self.node(0)) if rank else lead(ties, [self.node(1), self.node(2)])

    def settle(self, first=()):
        for rank in (*first, *[0, 1, 2] * 7):
            self.step(rank)


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.integers(0, 2), st.lists(st.integers(0, 2), max_size=12))
def test_one_death_sends_one_restart_round_the_group_in_any_order(dead, order):
    group = Group()
    group.settle()

    group.restart(dead)
    group.settle(order)

    # A dead worker's next run may have met the old leader, and then ends with it.
    assert group.restarts[dead] in ((1, 2) if dead else (1,))
    assert [count for rank, count in enumerate(group.restarts) if rank != dead] == [1, 1]
    assert group.ties[0] == GroupMembership("0.1", {rank: group.ties[rank].run for rank in (1, 2)})


def test_a_pod_that_is_unreachable_or_yet_to_start_restarts_nobody():
    leader, worker = GroupMembership("a", {1: "b"}), GroupMembership("b", {0: "a"})

    assert lead(leader, []) == lead(leader, [Node("group", 2)]) == leader
    assert follow(worker, None) == worker
    assert follow(GroupMembership("b"), Node("group", 0)) == GroupMembership("b")


def test_a_worker_does_not_join_a_run_that_is_over():
    ending = Node("group", 0, "a", "", True)

    assert follow(GroupMembership("b"), ending).peers == {}
    assert follow(GroupMembership("b"), replace(ending, over=False)).peers == {0: "a"}
