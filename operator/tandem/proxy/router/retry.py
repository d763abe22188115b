"""Whether a failed attempt may be made again elsewhere. No I/O."""

from typing import Final

from tandem.proxy.prefiller import UNKNOWN_PREFILL
from tandem.proxy.relay.errors import Cause, UpstreamError
from tandem.state import Capability, MemberState

MAX_ATTEMPTS = 5

# Why an attempt failed; also the `reason` label of the retry counter.
UNAVAILABLE = "unavailable"  # the member did not take it
FULL = "full"
CLOSED = "closed"  # the member's sidecar went away with it
ENGINE_FAULT = "engine_fault"  # an engine stalled, died or failed with it
NO_ROUTE = "no_route"  # its sidecar is of a release that lacks the route
NO_ADAPTER = "no_adapter"  # its sidecar lists no adapters, and its engine lacks this one

# The member is out until its next `/state`, and may then get the request again.
SUSPENDS: Final = (UNAVAILABLE, CLOSED)
# The member does not get this request again.
EXCLUDES: Final = (FULL, ENGINE_FAULT, NO_ROUTE, NO_ADAPTER)
# An engine may have worked on the request, and the request may be what made it fail.
REPEATS_WORK: Final = (CLOSED, ENGINE_FAULT)
# Later attempts name no prefill, if decode can do without.
SKIPS_PREFILL: Final = (UNKNOWN_PREFILL, ENGINE_FAULT)

_BY_REFUSAL = {
    b"queue_full": FULL,
    b"buffers_full": FULL,
    b"too_many_connections": FULL,
    b"not_ready": UNAVAILABLE,
    b"wrong_member": UNAVAILABLE,
    b"shutting_down": UNAVAILABLE,
    b"no_prefill": UNAVAILABLE,
    UNKNOWN_PREFILL.encode(): UNKNOWN_PREFILL,
    b"request_timeout": None,
    b"queue_timeout": None,
}


def reason_for_answer(
    status: int, refusal: bytes | None, should_retry: bytes | None, member: MemberState
) -> str | None:
    """None if the answer is the client's to have."""
    if should_retry == b"false":
        return None
    if refusal in _BY_REFUSAL:
        return _BY_REFUSAL[refusal]
    if refusal == b"not_found" and Capability.EXTRA_ROUTES not in member.capabilities:
        return NO_ROUTE
    # 501 means that the route is switched off, and every member would say the same.
    return ENGINE_FAULT if status >= 500 and status != 501 else None


def is_decodes_fault(reason: str | None, refusal: bytes | None) -> bool:
    """Whether an answer can count towards ejecting the pod. A stalled one is out of rotation anyway."""
    return reason == ENGINE_FAULT and refusal not in (b"handoff_failed", b"engine_stalled")


def reason_for_error(error: UpstreamError) -> str:
    if error.unsent:
        return UNAVAILABLE
    return ENGINE_FAULT if error.cause == Cause.STALLED else CLOSED


class Budget:
    """Retries that repeat an engine's work may add a fifth to the traffic, so they cause no overload."""

    SHARE = 0.2
    PER_SECOND = 10.0
    BURST = 2048.0  # all that one large engine holds when it dies

    def __init__(self) -> None:
        self._credit = self.BURST

    def earn(self, requests: int, seconds: float) -> None:
        self._credit = min(self._credit + requests * self.SHARE + seconds * self.PER_SECOND, self.BURST)

    def allows(self, reasons: list[str]) -> bool:
        """`reasons` has one entry for each failed attempt of a request. Spends the credit that it grants."""
        if len(reasons) - reasons.count(NO_ADAPTER) >= MAX_ATTEMPTS:  # cheap, and at most one for each pod
            return False
        if reasons[-1] in REPEATS_WORK:
            # The request itself may be what stalls engines, so after one it gets to meet only one more.
            if ENGINE_FAULT in reasons[:-1] or self._credit < 1:
                return False
            self._credit -= 1
        return True
