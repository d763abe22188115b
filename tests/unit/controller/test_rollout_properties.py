"""The planner on random sizes, capacities, budgets, failures and edits. A failure names its seed."""

import os
import random

import pytest

from tests.support.rollouts import OTHER, ModelCluster, need, pools

SEEDS = int(os.environ.get("ROLLOUT_SEEDS", "250"))
BUDGETS = [{}] * 5 + [
    {"max_surge": surge, "max_unavailable": unavailable}
    for surge, unavailable in ((0, None), (0, 1), (1, 0), (1, 1), (2, None), (3, 2))
]


def any_spec(rng, like=None):
    """The arguments of `pools`: new ones, or `like` with an edit or two."""
    choices = {
        "key": lambda: rng.choice(["a", "b", "c", "tied-a", "tied-b"]),
        "prefill": lambda: rng.choice([None, 0, 1, 1, 1, 2, 3, 5]),
        "decode": lambda: rng.choice([0, 1, 1, 1, 1, 2, 2, 3, 6]),
        "sizes": lambda: (rng.choice([1, 1, 1, 2]), rng.choice([1, 1, 1, 2, 4])),
        "edits": lambda: (rng.choice(["", "x"]), rng.choice(["", "x", "y"])),
    }
    fields = rng.sample([*choices, "key", "edits"], rng.randint(1, 2)) if like else choices
    return (like or {}) | {field: choices[field]() for field in fields}


def built(arguments, budgets):
    return pools(**arguments, tied=arguments["key"].startswith("tied"), **budgets)


def is_meant_to_serve(cluster):
    kind, aim = cluster.spec["decode"]
    return aim.replicas and (not kind.tied or cluster.aims["prefill"].replicas)


def checked_plan(cluster):
    """One pass of the planner, held to its promises."""
    roles = list(cluster.aims)
    was_up, was_done = cluster.is_up, cluster.is_done
    asked = {role: len(cluster.live(role)) for role in roles}
    serving = {role: len(cluster.serving(role)) for role in roles}
    is_full = any(pod.state == "blocked" for pod in cluster.pods)
    # The spec's own scale-down may leave a pair that has yet to be proven.
    shrinks = any(k.tied and len(cluster.live(kind=k)) > aim.replicas for k, aim in cluster.spec.values())

    changed = cluster.plan()

    assert not (was_done and changed)
    if shrinks:
        return changed
    for role, aim in cluster.aims.items():
        assert len(cluster.live(role)) <= max(asked[role], aim.replicas + aim.max_surge), "surged too far"
        keys = {pod.kind.kv_key for pod in cluster.live(OTHER[role])}
        is_tied = any(kind.tied for kind in cluster.kinds.values())
        lost_partner = any(
            p.state == "draining" and p.kind.role == role and p.kind.kv_key not in keys for p in cluster.pods
        )
        if lost_partner and (role == "prefill" or is_tied):
            continue  # such a replica answers nobody
        short = aim.replicas - len(cluster.serving(role))
        if len(cluster.serving(role)) < serving[role] and is_meant_to_serve(cluster):
            if aim.max_unavailable is not None:
                assert short <= aim.max_unavailable, f"{role} is short of {short}"
            elif aim.max_surge and not is_full:
                assert short <= 0, f"{role} gave up a replica though there is room"
            elif role == "decode" and not is_tied:
                assert short <= 1, f"decode is short of {short}"
    if was_up and not cluster.is_up and is_meant_to_serve(cluster):
        stated = [aim for aim in cluster.aims.values() if aim.max_unavailable]
        assert any(is_full or not aim.max_surge for aim in stated), "it took the service down"
    return changed


def settle(cluster, steps=5000):
    for _ in range(steps):
        changed = checked_plan(cluster)
        if not sum(cluster.tick() for _ in range(cluster.random.randint(1, 3))) and not changed:
            return True
    return False


def play(seed):
    rng = random.Random(seed)
    budgets, arguments = rng.choice(BUDGETS), any_spec(rng)
    first = built(arguments, budgets)
    cluster = ModelCluster(first, need(first) + rng.choice([0, 0, 0, 1, 2, 100]), seed)

    for _ in range(rng.randint(0, 3)):  # edits that are overtaken, of which some are bad
        arguments = any_spec(rng, arguments)
        cluster.apply(built(arguments, budgets) if rng.random() < 0.8 else first)
        if fresh := {aim.revision for aim in cluster.aims.values()} - {p.kind.revision for p in cluster.pods}:
            rng.choice([cluster.crashing, cluster.hollow, set(), set()]).update(fresh)
        for _ in range(3):
            settle(cluster, rng.randint(0, 12))
            victims = [pod for pod in cluster.live() if pod.state in ("ready", "proven")]
            if victims and rng.random() < 0.3:
                rng.choice(victims).state = rng.choice(["lapsed", "loading", "draining"])

    last = first if rng.random() < 0.3 else built(any_spec(rng, arguments), budgets)
    cluster.apply(last)
    cluster.crashing -= {aim.revision for aim in cluster.aims.values()}
    cluster.hollow -= {aim.revision for aim in cluster.aims.values()}
    cluster.gpus = max(cluster.gpus, need(last))
    assert settle(cluster), "it never ends"
    if cluster.is_done:
        return "done"

    stall = cluster.stall
    assert stall, "it stands still and does not say so"
    assert cluster.gpus < 100 or not cluster.aims[stall.role].max_surge, "it stalls though there is room"
    if stall.outage and not budgets and not any(kind.tied for kind in cluster.kinds.values()):
        spare = sum(pod.kind.size for pod in cluster.live("prefill") if pod.is_placed)
        spare = min(spare, need({role: pool for role, pool in cluster.spec.items() if role == "prefill"}))
        assert spare < cluster.spec["decode"][0].size, "it stalls though prefill could make room"
    # Whoever follows the advice gets to the end.
    for _ in range(12):
        if stall := cluster.stall:
            kind, aim = cluster.spec[stall.role]
            assert stall.max_unavailable > (aim.max_unavailable or 0), "its advice is already followed"
            cluster.apply(
                cluster.spec
                | {stall.role: (kind, type(aim)(**vars(aim) | {"max_unavailable": stall.max_unavailable}))}
            )
            assert settle(cluster)
    assert cluster.is_done
    return "stalled"


@pytest.mark.parametrize("part", range(2))
def test_a_rollout_keeps_its_budgets_and_the_service_up_and_ends(part):
    ends = set()
    for seed in range(part, SEEDS, 2):
        try:
            ends.add(play(seed))
        except AssertionError as error:
            error.add_note(f"seed {seed}")
            raise
    assert ends == {"done", "stalled"}
