"""The resource's `status`. The API server drops any field that is not declared here."""

from collections.abc import Mapping
from typing import Annotated, Any, Final, Literal, Self

from pydantic import ConfigDict, Field, ValidationInfo, model_validator

from tandem.api.base import Model
from tandem.api.names import ROLES

Time = Annotated[str, Field(json_schema_extra={"format": "date-time"})]
ConditionStatus = Literal["True", "False", "Unknown"]

_STORED: Final = {"stored": True}


class ConditionType:
    AVAILABLE: Final = "Available"
    READY: Final = "Ready"
    RECONCILING: Final = "Reconciling"
    STALLED: Final = "Stalled"
    KV_TRANSFER: Final = "KVTransfer"
    KV_OFFLOAD: Final = "KVOffload"


class StatusModel(Model):
    model_config = ConfigDict(validate_by_name=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_later_fields(cls, data: Any, info: ValidationInfo) -> Any:
        """A stored status may have been written by a later release."""
        if info.context != _STORED or not isinstance(data, dict):
            return data
        known = {field.alias for field in cls.model_fields.values()}
        return {key: value for key, value in data.items() if key in known}

    @classmethod
    def of(cls, resource: Mapping[str, Any]) -> Self:
        """The status of a resource that the API server has returned."""
        return cls.model_validate(resource.get("status") or {}, context=_STORED)

    def to_json(self) -> dict[str, Any]:
        fields = self.model_dump(by_alias=True, exclude_none=True)
        return {key: value for key, value in fields.items() if value != []}


class PoolStatus(StatusModel):
    desired: int | None = None
    """Replicas that the pool is to have: the spec's, or the autoscaler's choice."""
    replicas: int = 0
    """Replicas that exist, of any revision."""
    ready: int = 0
    """Replicas that take requests."""
    updated: int = 0
    """Replicas of the target revision."""
    current_revision: str | None = None
    """The last revision that was rolled out and served. A rollback returns to it."""
    target_revision: str | None = None
    """The revision that the spec asks for."""
    selector: str | None = None
    """The label selector of the pool's pods."""


class Failure(StatusModel):
    reason: str
    """The cause, in one word."""
    message: str
    """The cause, for people."""


class CanaryPhase:
    STARTING: Final = "Starting"
    HOLDING: Final = "Holding"
    PROMOTED: Final = "Promoted"
    FAILED: Final = "Failed"


class SideStatus(StatusModel):
    requests: int = 0
    """Those that were sent here first, and have ended."""
    errors: int = 0
    """Of those, how many failed here."""
    first_token_seconds: float | None = None
    """Of streams. This and the next two are geometric means."""
    per_token_seconds: float | None = None
    """Between a stream's tokens."""
    unstreamed_seconds: float | None = None
    """Of another answer, for each of its tokens."""


class CanaryStatus(StatusModel):
    id: str
    """The value of the annotation tandem.dev/promote that lets it go on."""
    phase: str = CanaryPhase.STARTING
    """Starting, Holding, Promoted or Failed."""
    percent: int = 0
    """Its share of new conversations now. It is lower than the spec's while it lacks replicas."""
    since: Time | None = None
    """When it began to hold."""
    cluster_full: bool | None = None
    """Its replicas take the place of old ones, since a pod found no capacity."""
    message: str | None = None
    """Why it was promoted, or has failed."""
    stable: SideStatus | None = None
    """What the old revision has served meanwhile."""
    canary: SideStatus | None = None
    """What the new revision has served."""

    @property
    def is_open(self) -> bool:
        return self.phase in (CanaryPhase.STARTING, CanaryPhase.HOLDING)


class RolloutStatus(StatusModel):
    attempt: str
    """A hash of the target revisions, and of the limits that the rollout runs under."""
    most_ready: int = 0
    """The most new replicas that have been ready at once."""
    last_progress_time: Time | None = None
    """When the deadline's clock last started. Absent while it stands still."""
    failing_since: Time | None = None
    """Since when a new pod has had trouble that may pass, such as a failed pull."""
    failure: Failure | None = None
    """Why it was rolled back."""
    canary: CanaryStatus | None = None
    """Its canary."""


class KvProof(StatusModel):
    prefill: str
    """The pod that sent the KV."""
    decode: str
    """The pod that received it."""
    tokens: int = 0
    """0 where the engine does not count them."""
    bytes: int = 0
    """0 where the engine does not count them."""
    bytes_per_second: int = 0
    """0 where the engine does not time a transfer."""


class Restart(StatusModel):
    pod: str
    """The pod's name."""
    message: str
    """Its line in warnings."""


class Condition(StatusModel):
    type: str
    """Available, Ready, Reconciling, Stalled, KVTransfer or KVOffload."""
    status: ConditionStatus
    """Whether it holds."""
    reason: str | None = None
    """The cause, in one word."""
    message: str | None = None
    """The cause, for people."""
    last_transition_time: Time | None = None
    """When status last changed."""
    observed_generation: int | None = None
    """The generation that it describes."""

    @property
    def is_true(self) -> bool:
        return self.status == "True"


class Status(StatusModel):
    observed_generation: int = -1
    """The generation that this status describes; -1 until the operator has seen the service."""
    accepted_spec: str | None = None
    """A digest of the last spec that was applied. A later release goes on running that spec."""
    url: str | None = None
    """The service's address inside the cluster."""
    engine_type: str | None = None
    """The engine that engineVersion is a version of."""
    engine_version: str | None = None
    """The engine version in use. A service that states none keeps this one."""
    prefill: PoolStatus | None = None
    """The prefill pool."""
    decode: PoolStatus | None = None
    """The decode pool."""
    rollout: RolloutStatus | None = None
    """The rollout that is under way, or was rolled back. Absent otherwise."""
    kv_proof: KvProof | None = None
    """The hand-off that the condition KVTransfer quotes."""
    restarts: list[Restart] = Field(default_factory=list)
    """Restarts that pods have recovered from."""
    warnings: list[str] = Field(default_factory=list)
    """Findings that block nothing."""
    conditions: list[Condition] = Field(
        default_factory=list,
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    """The service's state, as kstatus reads it."""

    @property
    def roles(self) -> list[str]:
        return [role for role in ROLES if getattr(self, role)]

    def pool(self, role: str) -> PoolStatus:
        """An empty one for a pool that is not on record."""
        return (self.prefill if role == "prefill" else self.decode) or _NO_POOL

    def condition(self, kind: str) -> Condition:
        """An absent condition reads as Unknown, as is usual in Kubernetes."""
        found = next((each for each in self.conditions if each.type == kind), None)
        return found or Condition(type=kind, status="Unknown")

    @property
    def last_good(self) -> dict[str, str]:
        """The revisions that a rollback returns to, by role."""
        return {role: revision for role in ROLES if (revision := self.pool(role).current_revision)}

    @property
    def lines(self) -> list[str]:
        """Every line of text that it shows to people."""
        messages = (each.message or "" for each in self.conditions)
        return [*(line for message in messages for line in message.splitlines()), *self.warnings]


_NO_POOL: Final = PoolStatus()
