"""The headers that routers and sidecars of any release send each other. These names never change."""

from typing import Final

from tandem.proxy.relay.headers import HOP_BY_HOP

MEMBER: Final = b"x-tandem-member"  # the service, role and KV key that the sender expects at this address
PREFIX: Final = b"x-tandem-prefix"  # hashes of the prompt, which the sidecar publishes for other routers
UNCACHED: Final = b"x-tandem-uncached"  # the router's estimate of the prompt tokens that are to be computed
ROUTER: Final = b"x-tandem-router"  # which router sent a request of a tenant that has a limit
# On an answer: milliseconds in the sidecar's queue, in prefill and in transfer, and the prefill pod.
TIMING: Final = b"x-tandem-timing"
PREFILLER: Final = b"x-prefiller-host-port"
PREFILLER_URL: Final = b"x-prefiller-url"
# How long the prefill engine took. The rest of the round trip may have used up part of the KV lease.
PREFILL_SECONDS: Final = b"x-tandem-prefill-seconds"
SLOT_FILE: Final = b"x-tandem-slot-file"  # asks a prefill sidecar for the saved slot
SLOT_TOKENS: Final = b"x-tandem-slot-tokens"  # on its answer: how many tokens the file holds
SLOT_CACHED: Final = b"x-tandem-slot-cached"  # of those, how many prefill had cached

RECORD: Final = b"x-tandem-record"  # asks for a stream in frames (frames.py), and marks an answer that is one
# "SIZE TRIES": the body ends in a journal of that size, and TRIES continuations of it have failed.
RESUME: Final = b"x-tandem-resume"
OBSTACLE: Final = b"x-tandem-obstacle"  # on a refusal to resume: why

# Each hop writes these itself. Answers are read here, so they must come uncompressed.
NOT_FORWARDED: Final = HOP_BY_HOP | {
    b"accept-encoding", b"authorization", b"x-api-key", b"x-request-id",
    MEMBER, PREFIX, UNCACHED, ROUTER, PREFILLER, PREFILLER_URL, RECORD, RESUME,
}  # fmt: skip
