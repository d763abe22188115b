"""What the control plane asks of an engine. Code outside `engines/` goes through this, and names none."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from tandem.api.core import EnvSource, EnvVar, FieldSelector, KeySelector
from tandem.api.names import Role
from tandem.api.rules import Rule
from tandem.api.service import Service
from tandem.api.spec import Pool, Task, Vendor
from tandem.api.topology import Volume
from tandem.engines import layout
from tandem.engines.connector import Connector, select
from tandem.engines.flags import Flags
from tandem.engines.sizing import Sizing
from tandem.engines.speculation import Methods
from tandem.state import ENGINE_PORT
from tandem.units import amount

FILES_MOUNT = "/etc/tandem/engine"
CACHE_MOUNT = "/var/cache/tandem"
HOME_MOUNT = "/var/lib/tandem/home"

# Variables of each pod of a replica on several nodes.
RANK_VARIABLE = "TANDEM_NODE_RANK"  # 0 on the leader
LEADER_VARIABLE = "TANDEM_LEADER"  # its DNS name


class Expanded(str):
    """A word of a command line in which the kubelet is to replace `$(NAME)`. It holds no user's text."""


# As `Launch.host`, for an engine that other pods call. 0.0.0.0 and :: would each bind one family only.
POD_IP_VARIABLE = "TANDEM_POD_IP"
POD_IP = Expanded(f"$({POD_IP_VARIABLE})")


@dataclass(frozen=True)
class Folder:
    """A volume that the engine writes to, under any user ID."""

    name: str
    path: str
    volume: Volume = field(default_factory=Volume)  # by default an emptyDir
    holds_kv: bool = False  # then each KV key has its own part of the volume


@dataclass(frozen=True)
class InitStep:
    """A program that writes to one of the engine's folders before the engine starts. It sees `files` too."""

    name: str
    command: Sequence[str]
    folder: Folder
    in_engine_image: bool = False  # else in Tandem's


@dataclass(frozen=True)
class Launch:
    """How one pool's engine is started. Strings are plain text: rendering escapes them."""

    command: Sequence[str]  # empty: the image's entrypoint
    args: Sequence[str]
    env: Sequence[EnvVar] = ()  # the user's variables win over these
    files: Mapping[str, str] = field(default_factory=dict)  # name to content, in FILES_MOUNT
    host: str = "127.0.0.1"  # where the sidecar finds the engine
    port: int = ENGINE_PORT
    max_sequences: int | None = None  # where it is known before the engine starts
    shared_memory: str | None = None  # what /dev/shm needs if the pool states nothing
    memory: str | None = None  # the request, if the pool states no memory
    on_start: Sequence[str] = ()  # a command beside each start of the engine
    folders: Sequence[Folder] = ()
    ports: Mapping[str, int] = field(default_factory=dict)  # by name, where other pods are to find them
    public_ports: Mapping[str, int] = field(default_factory=dict)  # those of them that clients call
    steps: Sequence[InitStep] = ()
    streamed: Sequence[str] = ()  # the URIs in buckets that it reads by itself; a step downloads the others
    sidecar_args: Sequence[str] = ()  # more arguments for `tandem sidecar`


@dataclass(frozen=True)
class TierReading:
    block_size: int
    device_tokens: int  # that the device's cache holds; 0 if unknown
    loaded_tokens: int | None  # from the offload tier, so far


class TierTrial(Protocol):
    """What `tandem verify --offload` must know of an engine."""

    @property
    def headers(self) -> Mapping[str, str]: ...

    def read(self, metrics: bytes) -> TierReading: ...

    def request(self, prompt: Sequence[int], tokens: int, *, store: bool) -> dict[str, Any]:
        """The body of a greedy completion. Without `store`, the prompt should stay out of the tier."""

    def stored_events(self, frames: Sequence[bytes]) -> int:
        """How many events of one ZMQ message tell of blocks stored in the CPU tier."""


@dataclass(frozen=True)
class Engine:
    title: str
    default_version: str
    version_pattern: str  # its first group is the version as status shows it
    image: Callable[[str, Vendor], str]  # the official image for a version
    launch: Callable[[Service, Role], Launch]
    flags: Flags
    rules: Sequence[Rule]
    sizing: Callable[[Service, Role], Sizing]
    connectors: Sequence[Connector]
    speculative_methods: Callable[[Service], Methods]  # of its version
    tasks: Sequence[Task] = ("generate",)  # its wire has a probe for each
    served_name: Callable[[Service], str] = lambda service: service.served_name  # that it answers to
    vendor_versions: Mapping[str, str] = field(default_factory=dict)  # where an image lags the default
    tier: TierTrial | None = None
    needs_prefill: bool = False  # beside a prefill pool, its decode engines cannot serve a request alone
    fits_length: bool = False  # it takes `model.maxLength: auto`
    has_revisions: bool = True  # it can load one revision of a repository
    chains_connectors: bool = False  # it takes `kv.connectors`
    loads_adapters_live: bool = False  # its wire has an `AdapterApi`
    uses_rdma: bool = True  # to move KV, where its pods have such a device
    address_variables: Sequence[str] = ()  # each holds the address that the engine tells its peers
    old_driver_advice: str = ""  # a way to run on an NVIDIA driver that is older than its image needs
    has_options_file: bool = False
    has_attention_groups: bool = False

    def connector(self, service: Service) -> Connector | None:
        return select(self.connectors, service)

    def kv_identity(self, service: Service) -> Mapping[str, object]:
        """What this engine adds to the KV key."""
        connector = self.connector(service)
        return layout.kv_identity(self.flags, service) | (connector.kv_identity(service) if connector else {})


def engine_options(values: Mapping[str, object]) -> list[str]:
    """The sidecar's arguments that set options of the engine's wire. A value of None sets nothing."""
    pairs = (f"{key}={value}" for key, value in values.items() if value is not None)
    return [word for option in pairs for word in ("--engine-option", option)]


def pod_ip(name: str) -> EnvVar:
    source = EnvSource.model_construct(field_ref=FieldSelector.model_construct(field_path="status.podIP"))
    return EnvVar.model_construct(name=name, value_from=source)


def hub_token(service: Service) -> list[EnvVar]:
    secret = service.spec.model.token_secret
    if secret is None:
        return []
    source = EnvSource.model_construct(secret_key_ref=KeySelector(name=secret.name, key=secret.key))
    return [EnvVar.model_construct(name="HF_TOKEN", value_from=source)]


def hub_mirror(service: Service, variable: str = "HF_ENDPOINT") -> list[EnvVar]:
    mirror = service.spec.model.mirror
    return [EnvVar(name=variable, value=mirror.rstrip("/"))] if mirror else []


def cache_folder(service: Service) -> Folder:
    return Folder("cache", CACHE_MOUNT, service.spec.model.cache or Volume())


def cpu_threads(pool: Pool) -> int | None:
    """Engines count the node's cores, and more threads than the CPU limit allows only throttle each other."""
    limit = pool.resources.limits.get("cpu")
    return None if limit is None else max(1, math.floor(amount(limit)))
