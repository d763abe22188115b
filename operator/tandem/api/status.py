"""The resource's `status`. The API server drops any field that is not declared here."""

from typing import Annotated, Literal

from pydantic import Field

from tandem.api.base import Model

Time = Annotated[str, Field(json_schema_extra={"format": "date-time"})]


class PoolStatus(Model):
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


class Failure(Model):
    reason: str
    """The cause, in one word."""
    message: str
    """The cause, for people."""


class RolloutStatus(Model):
    attempt: str
    """A hash of the target revisions, and of the limits that the rollout runs under."""
    most_ready: int = 0
    """The most new replicas that have been ready at once."""
    last_progress_time: Time | None = None
    """When the deadline's clock last started. Absent while it stands still."""
    failure: Failure | None = None
    """Why it was rolled back."""


class Condition(Model):
    type: str
    """Available, Ready, Reconciling, Stalled, KVTransfer or KVOffload."""
    status: Literal["True", "False", "Unknown"]
    """Whether it holds."""
    reason: str | None = None
    """The cause, in one word."""
    message: str | None = None
    """The cause, for people."""
    last_transition_time: Time | None = None
    """When status last changed."""
    observed_generation: int | None = None
    """The generation that it describes."""


class Status(Model):
    observed_generation: int = -1
    """The generation that this status describes; -1 until the operator has seen the service."""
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
    warnings: list[str] = Field(default_factory=list)
    """Findings that block nothing."""
    conditions: list[Condition] = Field(
        default_factory=list,
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]},
    )
    """The service's state, as kstatus reads it."""
