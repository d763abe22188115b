"""What the operator, routers and sidecars tell each other: `/state` and the settings file.

Several releases can run in one cluster at once, so these formats only gain fields. Every field has a
default, unknown ones are ignored, and words such as `phase` are open strings. `version` would rise only with
a change that older readers would misread, so the `read_` functions refuse a later one.
"""

from typing import Annotated, Final, TypeVar

from msgspec import Meta, Struct, field, json

from tandem.curves import Point

FORMAT_VERSION: Final = 1

INFERENCE_PORT: Final = 8000
ADMIN_PORT: Final = INFERENCE_PORT + 1
ENGINE_PORT: Final = 8200

DEFAULT_TENANT: Final = "default"  # of a key with no name, and of every client where no key is asked for

VERSION_SUFFIX: Final = r"@([0-9a-f]{8})\Z"  # the pattern of what `versioned` adds to a name

# Files in the directory that a sidecar shares with its engine.
RESTART_MARKER: Final = "restart"
DRAIN_MARKER: Final = "drain"
STARTED_MARKER: Final = "started"  # on several nodes: touched at each start of the engine


class Phase:
    STARTING: Final = "starting"  # no token yet from this run of the engine
    READY: Final = "ready"
    STALLED: Final = "stalled"
    DRAINING: Final = "draining"


class Verdict:
    TRYING: Final = "trying"
    PROVEN: Final = "proven"
    BROKEN: Final = "broken"


class Capability:
    """What a sidecar can do beyond the first release, whose `/state` lists nothing."""

    KEY_FILES: Final = "keyFiles"  # it follows `Settings.key_files`
    SINGLE_USE: Final = "singleUse"  # it never sends transfer parameters twice
    STORED_RESPONSES: Final = "storedResponses"  # it relays a retrieve and a cancel
    EXTRA_ROUTES: Final = "extraRoutes"  # it follows `Settings.extra_routes`
    TENANTS: Final = "tenants"  # it queues fairly, guards stored responses, and counts for limits
    ALL: Final = (KEY_FILES, SINGLE_USE, STORED_RESPONSES, EXTRA_ROUTES, TENANTS)  # whatever its engine
    RESUME: Final = "resume"  # it records streams and continues them, in the format of proxy/frames.py
    LIVE_ADAPTERS: Final = "liveAdapters"  # it follows `Settings.live_adapters`


class KeyCount(Struct, rename="camel", frozen=True):
    """What a process found in its own API key file."""

    usable: int = 0
    short: int = 0  # of those, how many are short enough to guess
    ignored: int = 0  # lines that are neither a key nor a comment
    ignored_lines: tuple[int, ...] = ()  # the numbers of the first few
    tenants: int = 0  # how many have a key
    keyless: tuple[str, ...] = ()  # the first few tenants of the settings that have none


class Pair(Struct, rename="camel", frozen=True):
    """What a decode engine knows of its KV path from one run of one prefill engine."""

    prefill: str = ""  # the pod's name
    boot: str = ""
    verdict: str = Verdict.TRYING
    detail: str = ""
    # What the last proof moved; 0 where the engine does not count it.
    tokens: int = 0
    bytes: int = 0
    seconds: float = 0.0


class Node(Struct, rename="camel", frozen=True):
    """A pod's place in a replica on several nodes."""

    replica: str = ""
    rank: int = 0  # 0 is the leader
    run: str = ""  # new for each start of the engine's container; empty before the first
    follows: str = ""  # the leader's run that this worker's has joined
    over: bool = False  # this run is about to end


class PromptWork(Struct, rename="camel", frozen=True):
    """An engine's work on prompts, in the routers' estimates of uncached tokens."""

    queued_tokens: int = 0
    # What it has lately computed, and in how long. Both fade with time.
    timed_tokens: float = 0.0
    timed_seconds: float = 0.0


class Timings(Struct, rename="camel", frozen=True, omit_defaults=True):
    """How long an engine has taken. All but `transfers` is given only where there are latency targets."""

    transfers: tuple[Point, ...] = ()  # by the prompt's tokens: from prefill's answer to the first token
    prompts: tuple[Point, ...] = ()  # by uncached tokens: until the first token, where nothing was ahead
    steps: tuple[Point, ...] = ()  # by the requests in the batch: from one token to the next
    # Sums that fade with time: over the prompts that it has computed, with their wait,
    first_tokens: float = 0.0
    first_token_seconds: float = 0.0
    # and over the later tokens of its streams.
    tokens: float = 0.0
    token_seconds: float = 0.0
    token_batches: float = 0.0


class TenantUse(Struct, array_like=True, frozen=True):
    """What one router has sent a decode pod for a tenant that has a limit."""

    router: str = ""  # empty for requests that came through none
    requests: int = 0
    tokens: int = 0  # in the last minute
    relief: float = 0.0  # seconds until a fifth of those tokens is older than a minute


class AdapterPhase:
    LOADED: Final = "loaded"
    LOADING: Final = "loading"
    FAILED: Final = "failed"


class AdapterState(Struct, rename="camel", frozen=True, omit_defaults=True):
    """An adapter in one engine."""

    name: str = ""
    version: str = ""  # empty for one that the engine was started with
    phase: str = AdapterPhase.LOADED
    detail: str = ""  # why it failed, in the engine's words


class MemberState(Struct, rename="camel", frozen=True):
    """A sidecar's `/state`."""

    version: int = FORMAT_VERSION
    service: str = ""  # the InferenceService's UID
    pod: str = ""
    role: str = "decode"
    engine: str = ""
    kv_key: str = ""
    revision: str = ""
    boot: str = ""  # new for each run of the engine
    phase: str = Phase.STARTING
    detail: str = ""  # why it is not ready, in the engine's own words where it gave any
    restarts: int = 0  # how many this sidecar has asked for
    restart_cause: str = ""  # of the latest
    inflight: int = 0
    running: int = 0
    waiting: int = 0
    kv_usage: float = 0.0
    queued_tokens: int = 0  # an estimate of the prompt tokens that a prefill engine has yet to compute
    offloaded_bytes: int = 0  # stored in the offload tier during this run
    pairs: tuple[Pair, ...] = ()
    needs_prefill: bool = False  # a decode engine that cannot serve alone
    transfer_port: int = 0  # where a decode engine meets this prefill engine, if it must be told
    progress: float = 0.0  # grows with the engine's work, in a unit of its own
    slots: int = 0  # how many requests the engine runs at once
    prefixes: tuple[str, ...] = ()  # routers' opaque hashes of its latest prompts, for the other routers
    node: Node = field(default_factory=Node)
    capabilities: tuple[str, ...] = ()
    model: str = ""  # the name that its engine serves the model under, if the sidecar was told
    prompts: PromptWork | None = None  # None: a sidecar of the first release
    timings: Timings | None = None  # None: a sidecar that times nothing
    cache_tokens: int = 0  # what its KV cache holds; 0 where that is not known
    written_tokens: int = 0  # put in that cache during this run
    tenants: dict[str, list[TenantUse]] = field(default_factory=dict)  # by name
    # None: the sidecar does not know. Of two versions of an adapter, the one to use comes first.
    adapters: tuple[AdapterState, ...] | None = None


class MemberView(Struct, rename="camel", frozen=True):
    """One member as a router sees it. While it is unreachable, `state` is the last one read."""

    address: str = ""
    reachable: bool = False
    state: MemberState = field(default_factory=MemberState)
    ejected: str = ""  # why this router sends it nothing but a trial request now and then


class Targets(Struct, rename="camel", frozen=True):
    """Seconds that nine requests in ten should not exceed. 0: there is no such target."""

    first_token: float = 0.0
    per_token: float = 0.0


class Traffic(Struct, rename="camel", frozen=True):
    """What a router has lately served. Counts and sums fade with time, so they are not whole."""

    targets: Targets = field(default_factory=Targets)  # that it was measured against
    requests_per_second: float = 0.0
    prompt_tokens_per_second: float = 0.0  # uncached, by estimate
    answer_tokens_per_second: float = 0.0  # that those requests will take, by the streams that have ended
    prompts: tuple[tuple[float, float], ...] = ()  # a number of uncached tokens, and how many had about that
    streams: float = 0.0  # that have ended, or were refused
    first_tokens: float = 0.0  # of those, how many got one
    first_tokens_met: float = 0.0
    first_token_seconds: float = 0.0
    answers: float = 0.0  # streams with further tokens
    per_token_met: float = 0.0
    per_token_seconds: float = 0.0  # of each answer's mean


class Latencies(Struct, rename="camel", frozen=True):
    """Sums of logarithms of seconds, so that a few very long prompts do not decide a comparison."""

    count: int = 0
    log_sum: float = 0.0
    log_squares: float = 0.0


class SideTraffic(Struct, rename="camel", frozen=True):
    requests: int = 0
    errors: int = 0
    first_token: Latencies = field(default_factory=Latencies)
    per_token: Latencies = field(default_factory=Latencies)
    unstreamed: Latencies = field(default_factory=Latencies)  # an answer's time, divided by its tokens


class CanaryTraffic(Struct, rename="camel", frozen=True):
    """What one router has sent to each side since the canary took its first request."""

    attempt: str = ""
    stable: SideTraffic = field(default_factory=SideTraffic)
    canary: SideTraffic = field(default_factory=SideTraffic)


class RouterState(Struct, rename="camel", frozen=True):
    """A router's `/state`."""

    version: int = FORMAT_VERSION
    service: str = ""
    pod: str = ""
    draining: bool = False
    inflight: int = 0
    held: int = 0  # requests that wait for a usable member
    requests: int = 0  # since it started
    members: tuple[MemberView, ...] = ()
    keys: KeyCount | None = None  # None: it asks for no key, or is of the first release
    dns_error: str = ""  # why its last look-up of the members failed
    traffic: Traffic | None = None  # only where there are latency targets
    canary: CanaryTraffic | None = None  # only while its settings have one


class PoolSettings(Struct, rename="camel", frozen=True):
    max_queue: int = 256


class Tenant(Struct, rename="camel", frozen=True, omit_defaults=True):
    name: str = DEFAULT_TENANT
    priority: int = 0
    weight: Annotated[int, Meta(ge=1)] = 1
    tokens_per_minute: int = 0  # 0: no limit, as for the next
    max_requests: int = 0


class Tracing(Struct, rename="camel", frozen=True):
    endpoint: str = ""
    sample_ratio: float = 1.0


class Upstream(Struct, rename="camel", frozen=True, omit_defaults=True):
    """An InferenceService behind an endpoint."""

    host: str = ""
    port: int = INFERENCE_PORT
    models: tuple[str, ...] = ()  # the names that lead to it
    asks_for_key: bool = False


class Canary(Struct, rename="camel", frozen=True):
    attempt: str = ""  # of the rollout. With another, routers count from zero
    percent: int = 0
    # The new revisions, by role. Both sides share a pool that is not here.
    revisions: dict[str, str] = field(default_factory=dict)


class LiveAdapter(Struct, rename="camel", frozen=True):
    name: str = ""
    version: str = ""  # changes with its URI
    location: str = ""  # as the engine is told


class Settings(Struct, rename="camel", frozen=True):
    """What sidecars and routers re-read while they run. Times are seconds and sizes are bytes."""

    version: int = FORMAT_VERSION
    startup_timeout: float = 1800.0
    stall_timeout: float = 30.0
    restart_after: float = 150.0  # 0: never
    drain_timeout: float = 300.0
    request_timeout: float = 3600.0
    max_request_size: int = 32 << 20
    policy: str = "prefix"
    min_prompt_tokens: int = 0
    wake_timeout: float = 0.0  # how long a request waits for a pool at zero. 0: it does not scale to zero
    max_held: int = 1024  # by each router
    prefill: PoolSettings = field(default_factory=PoolSettings)
    decode: PoolSettings = field(default_factory=PoolSettings)
    # Only while revisions differ in their API keys: each one's file in --other-api-keys, or "" for no key.
    key_files: dict[str, str] = field(default_factory=dict)
    model: str = ""  # the served name
    aliases: tuple[str, ...] = ()
    adapters: tuple[str, ...] = ()  # their names
    cors_origins: tuple[str, ...] = ()  # "*" is any
    extra_routes: tuple[str, ...] = ()  # each is "METHOD /path"
    resume: bool = True  # a stream that loses its pod goes on from another
    leaving: tuple[str, ...] = ()  # decode pods whose node is going, so their streams are moved at once
    always_hand_off: bool = False  # `min_prompt_tokens` is stated as 0, so no prompt is weighed
    external_cache: bool = False  # a KV connector keeps what engines evict
    targets: Targets | None = None
    tenants: tuple[Tenant, ...] = ()
    routers: int = 2  # that share the tenants' limits
    tracing: Tracing | None = None
    services: tuple[Upstream, ...] = ()  # of an endpoint
    canary: Canary | None = None
    live_adapters: tuple[LiveAdapter, ...] = ()


def versioned(name: str, version: str) -> str:
    """An adapter's name in its engine. Each version has its own, and so its own KV in every cache."""
    return f"{name}@{version}" if version else name


def decode_can_serve(needs_prefill: bool, *, has_prefill: bool) -> bool:
    """Whether a ready decode engine answers requests. Most compute prompts themselves if they must."""
    return has_prefill or not needs_prefill


_Document = TypeVar("_Document", MemberState, RouterState, Settings)


def _read(text: bytes, kind: type[_Document]) -> _Document:
    try:
        document = json.decode(text, type=kind)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if document.version > FORMAT_VERSION:
        raise ValueError(f"it has format {document.version}, and this release reads up to {FORMAT_VERSION}")
    return document


def read_member_state(text: bytes) -> MemberState:
    """Raises ValueError, as the next two do."""
    return _read(text, MemberState)


def read_router_state(text: bytes) -> RouterState:
    return _read(text, RouterState)


def read_settings(text: bytes) -> Settings:
    return _read(text, Settings)
