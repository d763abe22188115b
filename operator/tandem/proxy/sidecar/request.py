"""What a sidecar's stages know of a request, beyond what a router's do."""

from tandem.engines.fields import Fields
from tandem.engines.route import Route
from tandem.proxy.members import Member
from tandem.proxy.relay.headers import Headers
from tandem.proxy.request import Request
from tandem.proxy.sidecar.fair_queue import Ticket
from tandem.proxy.sidecar.prompt_queue import QueuedPrompt
from tandem.proxy.sidecar.slots import SlotClaim


class SidecarRequest(Request):
    def __init__(self, id: bytes, route: Route, path: bytes, headers: Headers, arrived: float) -> None:
        super().__init__(id, route, path, headers, arrived)
        # From parsing.
        self.fields: Fields = {}  # the body's top level, as the engine is to get it
        self.is_edited = False  # `fields` differ from `body`
        self.unstreamed: Fields | None = None  # the client's fields, if we stream what it did not
        self.answers_at_once = False  # as soon as the engine has the KV: a stream, or a token or two
        self.shows_work = route.computes and route.shows_work  # a 200 for it shows that the engine works
        self.single_use = False  # it carries transfer fields that may reach the engine only once
        self.prefills: list[Member] | None = None  # those to try first. Empty: any. None: no hand-off
        # From admission.
        self.admitted: float | None = None  # when, by the sidecar's `AwakeClock`
        self.queued_tokens = 0
        self.queued_prompt: QueuedPrompt | None = None  # until its first token
        self.prefix = ""  # the router's summary of its prompt
        self.has_waited = False  # for a slot, or behind another prompt
        self.ticket: Ticket | None = None  # where requests take turns
        self.held_seconds = 0.0  # until it was this one's
        self.slot: SlotClaim | None = None  # where the sidecar owns the engine's slots
        self.prefilled = 0.0  # when prefill had computed its prompt, by the `AwakeClock`
        self.is_computed_here = False  # the engine was given the prompt, and no KV
        self.is_accepted = False  # an engine has answered it with a 200

    @property
    def has_broken_prefill(self) -> bool:
        return any(attempt.broke_engine for attempt in self.attempts)

    @property
    def shows_first_token(self) -> bool:
        """Whether the engine is asked for a stream."""
        return self.asks_for_stream or self.unstreamed is not None

    def release_body(self) -> None:
        super().release_body()
        self.fields = {}  # they point into the body
