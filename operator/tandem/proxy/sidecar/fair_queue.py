"""The order in which waiting requests get the engine: by priority, and then by fair share of tokens. No I/O.

It is the virtual token counter of "Fairness in Serving Large Language Models" (Sheng and others, 2024). Each
tenant has a counter of the tokens that it has had, over its weight, and the lowest goes first. A tenant that
begins to wait is raised to the counter that was last served, so idleness earns no credit.
"""

from collections import deque
from typing import Final

from tandem.state import Tenant

OUTPUT_COST: Final = 2  # of a prompt token's
_FIRST_ANSWER: Final = 256.0  # tokens
_SMOOTHING: Final = 0.2


class Share:
    """One tenant's counter and waiting requests."""

    def __init__(self, tenant: Tenant) -> None:
        self.priority, self.weight = tenant.priority, tenant.weight
        self.counter = 0.0
        self.unsettled = 0.0  # of the counter: the guesses for answers that still run
        self.usual_answer = _FIRST_ANSWER
        self.waiting: deque[Ticket] = deque()
        self.requests = 0  # waiting or not

    def goes_before(self, other: "Share") -> bool:
        return (
            self.counter < other.counter
            if self.priority == other.priority
            else self.priority > other.priority
        )


class Ticket:
    def __init__(self, share: Share, prompt_tokens: int, now: float) -> None:
        self.share, self.prompt_tokens, self.arrived = share, prompt_tokens, now
        self.is_waiting = False
        self.prepaid = -1.0  # what the counter was charged for its answer, once it is served


class FairQueue:
    def __init__(self) -> None:
        self.length = 0
        self._shares: dict[str, Share] = {}
        self._waiting: dict[Share, None] = {}
        self._served: dict[int, float] = {}  # by priority: the counter that was last served, less its guesses

    def ticket(self, tenant: Tenant, prompt_tokens: int, now: float) -> Ticket:
        share = self._shares.get(tenant.name)
        if share is None or share.priority != tenant.priority:
            share = self._shares[tenant.name] = Share(tenant)
        share.weight = tenant.weight
        share.requests += 1
        if not share.waiting:
            share.counter = max(share.counter, self._served.get(share.priority, 0.0))
        return Ticket(share, prompt_tokens, now)

    def add(self, ticket: Ticket) -> None:
        ticket.is_waiting = True
        ticket.share.waiting.append(ticket)
        self._waiting[ticket.share] = None
        self.length += 1

    def remove(self, ticket: Ticket) -> None:
        ticket.is_waiting, share = False, ticket.share
        share.waiting.remove(ticket)
        self.length -= 1
        if not share.waiting:
            del self._waiting[share]

    def first(self) -> Ticket:
        best: Share | None = None
        for share in self._waiting:
            if best is None or share.goes_before(best):
                best = share
        assert best
        return best.waiting[0]

    def serve(self, ticket: Ticket) -> None:
        """An answer's length is not known yet, so the tenant's usual one is charged for now."""
        share = ticket.share
        # A guess may be refunded. A tenant that had been raised to it would wait until it was used up.
        settled = share.counter - share.unsettled
        self._served[share.priority] = max(settled, self._served.get(share.priority, 0.0))
        ticket.prepaid = OUTPUT_COST * share.usual_answer / share.weight
        share.unsettled += ticket.prepaid
        share.counter += ticket.prompt_tokens / share.weight + ticket.prepaid

    def settle(self, ticket: Ticket, answer_tokens: int) -> None:
        share = ticket.share
        share.requests -= 1
        if ticket.prepaid >= 0:
            share.unsettled -= ticket.prepaid
            share.counter += OUTPUT_COST * answer_tokens / share.weight - ticket.prepaid
            share.usual_answer += (answer_tokens - share.usual_answer) * _SMOOTHING

    def to_displace_for(self, tenant: Tenant) -> Ticket | None:
        """In a full queue: the newest request of the tenant that has least claim, unless that is this one."""
        own = self._shares.get(tenant.name)
        worst, claim = None, (tenant.priority, -((len(own.waiting) if own else 0) + 1) / tenant.weight)
        for share in self._waiting:
            if (other := (share.priority, -len(share.waiting) / share.weight)) < claim:
                worst, claim = share.waiting[-1], other
        return worst

    def passed_over(self, since: float) -> list[Ticket]:
        """Those that have waited since then, and are behind a higher priority."""
        old = [share for share in self._waiting if share.waiting[0].arrived <= since]
        busy = [share.priority for share in self._shares.values() if share.requests] if old else []
        lower = [share for share in old if share.priority < max(busy, default=share.priority)]
        return [ticket for share in lower for ticket in share.waiting if ticket.arrived <= since]

    def forget_idle(self) -> None:
        """Drops idle tenants whose counter would be raised to the last served one anyway."""
        self._shares = {
            name: share
            for name, share in self._shares.items()
            if share.requests or share.counter > self._served.get(share.priority, 0.0)
        }
