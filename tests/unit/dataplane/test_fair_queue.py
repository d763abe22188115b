"""The order in which tenants get a full engine, and how many requests that is given."""

from collections import Counter

import pytest

from tandem.proxy.sidecar.batch_limit import BatchLimit
from tandem.proxy.sidecar.fair_queue import FairQueue
from tandem.state import Tenant

FLOOD, LIGHT = Tenant("flood"), Tenant("light")


class Queue:
    def __init__(self):
        self.queue, self.answers = FairQueue(), {}

    def __getattr__(self, name):  # a compiled class cannot be subclassed
        return getattr(self.queue, name)

    def wait(self, tenant, count=1, prompt=100, answer=50, now=0.0):
        for _ in range(count):
            self.add(ticket := self.ticket(tenant, prompt, now))
            self.answers[ticket] = tenant.name, answer
        return ticket

    def run(self, count):
        """Serves so many, one at a time. Returns whose they were."""
        served = []
        for _ in range(count):
            self.remove(ticket := self.first())
            self.serve(ticket)
            self.settle(ticket, self.answers[ticket][1])
            served.append(self.answers[ticket][0])
        return served


def test_one_tenant_is_served_in_order():
    queue = Queue()
    tickets = [queue.wait(FLOOD, prompt=size) for size in (900, 1, 500)]
    for ticket in tickets:
        assert queue.first() is ticket
        queue.run(1)


def test_a_light_tenant_passes_a_flood():
    queue = Queue()
    queue.wait(FLOOD, 200)
    for _ in range(5):
        queue.run(7)
        queue.wait(LIGHT)
        assert queue.run(1) == ["light"]


@pytest.mark.parametrize("ended", [0, 4, 12])
def test_a_light_tenant_passes_a_new_flood_whose_answers_are_shorter_than_was_guessed(ended):
    queue, batch = Queue(), []
    queue.wait(FLOOD, 200, prompt=7, answer=12)

    def step():
        """The oldest of a batch of 32 ends, and the next takes its place. Returns whose that is."""
        if len(batch) == 32:
            queue.settle(batch.pop(0), 12)
        queue.remove(ticket := queue.first())
        queue.serve(ticket)
        batch.append(ticket)
        return queue.answers[ticket][0]

    for _ in range(32 + ended):
        step()
    for _ in range(3):
        queue.wait(LIGHT, prompt=7, answer=12)
        served = [step() for _ in range(40)]
        assert "light" in served[:2]


def test_idleness_earns_no_credit():
    queue = Queue()
    queue.wait(FLOOD, 300)
    queue.run(200)
    queue.wait(LIGHT, 100)
    assert Counter(queue.run(20))["flood"] >= 9


@pytest.mark.parametrize(
    ("other", "sizes", "ratio"),
    [
        (Tenant("other", weight=3), {}, 3),
        (Tenant("other"), {"prompt": 700}, 0.25),
        (Tenant("other"), {"answer": 150}, 0.5),
    ],
)
def test_shares_are_of_tokens_by_weight(other, sizes, ratio):
    queue = Queue()
    queue.wait(FLOOD, 500)
    queue.wait(other, 500, **sizes)
    served = Counter(queue.run(400))
    assert served["other"] / served["flood"] == pytest.approx(ratio, rel=0.05)


def test_a_higher_priority_goes_first_and_the_lower_is_then_found_passed_over():
    queue = Queue()
    old, _ = queue.wait(LIGHT, now=0), queue.wait(LIGHT, now=20)
    assert queue.passed_over(since=10) == []  # it has only waited
    queue.wait(Tenant("urgent", priority=1), 5, now=30)
    assert queue.run(4) == ["urgent"] * 4
    assert queue.passed_over(since=10) == [old]


def test_in_a_full_queue_the_tenant_with_the_least_claim_gives_way():
    queue = Queue()
    queue.wait(LIGHT, 2)
    newest = queue.wait(FLOOD, 10)
    assert [queue.to_displace_for(each) for each in (LIGHT, FLOOD, Tenant("low", priority=-1))] == [
        newest,
        None,
        None,
    ]
    low = queue.wait(Tenant("low", priority=-1))
    assert queue.to_displace_for(FLOOD) is low


@pytest.mark.parametrize("capacity", [3, 40, 700])
def test_the_limit_finds_an_engines_capacity_and_follows_it(capacity):
    limit = BatchLimit(0, may_exceed=False)
    for room in (capacity, 4 * capacity, capacity):
        for _ in range(10):
            given = limit.value
            limit.follow(given, 50, min(given, room), max(given - room, 0))
        assert room < limit.value <= room + max(room // 8, 1)


def test_stated_slots_bound_the_limit_from_the_start():
    limit = BatchLimit(16, may_exceed=False)
    limit.follow(18, 100, 0, 0)
    assert (limit.value, limit.is_reached) == (18, True)
