"""Holds requests back from a full engine, and lets them go in the fair queue's order."""

import asyncio
from typing import Final

from tandem.proxy.relay.errors import HttpError
from tandem.proxy.sidecar.fair_queue import FairQueue, Ticket
from tandem.state import Tenant

LONGEST_PASSED_OVER: Final = 30.0  # seconds


class Turns:
    def __init__(self) -> None:
        self.queue = FairQueue()
        self._futures: dict[Ticket, asyncio.Future[HttpError | None]] = {}

    def hold(self, ticket: Ticket) -> asyncio.Future[HttpError | None]:
        """The result is a refusal, or None when it is the request's turn."""
        self.queue.add(ticket)
        future = self._futures[ticket] = asyncio.get_running_loop().create_future()
        return future

    def release(self, count: int) -> None:
        for _ in range(min(count, self.queue.length)):
            ticket = self.queue.first()
            self._end_wait(ticket, None)
            self.queue.serve(ticket)

    def leave(self, ticket: Ticket, answer_tokens: int) -> None:
        if ticket.is_waiting:
            self._end_wait(ticket, None)
        self.queue.settle(ticket, answer_tokens)

    def displace_for(self, tenant: Tenant, refusal: HttpError) -> bool:
        ticket = self.queue.to_displace_for(tenant)
        if ticket:
            self._end_wait(ticket, refusal)
        return ticket is not None

    def refuse_passed_over(self, now: float) -> None:
        message = f"It has waited for {LONGEST_PASSED_OVER:g}s behind requests of a higher priority."
        for ticket in self.queue.passed_over(now - LONGEST_PASSED_OVER):
            self._end_wait(ticket, HttpError(429, "queue_timeout", message))

    def _end_wait(self, ticket: Ticket, refusal: HttpError | None) -> None:
        self.queue.remove(ticket)
        future = self._futures.pop(ticket)
        if not future.done():
            future.set_result(refusal)
