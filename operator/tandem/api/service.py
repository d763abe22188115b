"""A parsed InferenceService, and the values that follow from its spec whatever the engine."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, Final

from tandem.api.core import EnvVar
from tandem.api.names import KIND, ROLES, Role
from tandem.api.rollout import Budget
from tandem.api.sources import Source
from tandem.api.spec import Adapter, Gpu, Pool, Spec, Transfer, Vendor
from tandem.api.topology import Offload
from tandem.state import LiveAdapter, Targets
from tandem.units import amount, seconds

DEFAULT_VENDOR: Final[Vendor] = "nvidia"
GPU_RESOURCES: Final = {
    "nvidia": "nvidia.com/gpu",
    "amd": "amd.com/gpu",
    "intel": "gpu.intel.com/i915",
    "ascend": "huawei.com/Ascend910",
}
MIG_PREFIX: Final = "nvidia.com/mig-"
PRODUCT_LABELS: Final = {
    "nvidia": "nvidia.com/gpu.product",
    "amd": "amd.com/gpu.product-name",
    "intel": "gpu.intel.com/product",
    "ascend": "node.kubernetes.io/npu.chip.name",
}
_DEADLINE_MARGIN: Final = 600.0  # for scheduling, pulling the image and proving the hand-off


@dataclass(frozen=True)
class Service:
    name: str
    namespace: str
    spec: Spec
    uid: str = ""
    annotations: Mapping[str, str] = field(default_factory=dict)
    # `parse` leaves it empty. `validate.check` resolves it, since that takes the engine's catalog and status.
    engine_version: str = ""
    connectors: Sequence[str] = ("nixl", "mooncake")  # only for `connector`
    kind: str = KIND  # of the resource that owns its children. See api/endpoint.py

    @property
    def roles(self) -> tuple[Role, ...]:
        return ROLES if self.spec.prefill else ("decode",)

    @property
    def source(self) -> Source:
        return Source.of(self.spec.model.uri)

    def locate(self, uri: str) -> Source:
        """Where the engine finds the model, an adapter or a draft model."""
        return self.source if uri == self.spec.model.uri else Source.of(uri, self.source)

    def uris(self) -> Iterator[tuple[str, str]]:
        """All that the engine loads at its start, with its path. The model comes first."""
        yield "spec.model.uri", self.spec.model.uri
        for index, adapter in enumerate(self.start_adapters):
            yield f"spec.model.adapters[{index}].uri", adapter.uri
        for path, uri in self.spec.engine.uris():
            yield f"spec.engine.{path}", uri

    @property
    def loads_adapters_live(self) -> bool:
        return self.spec.model.adapter_loading == "live"

    @property
    def start_adapters(self) -> list[Adapter]:
        return [] if self.loads_adapters_live else self.spec.model.adapters

    @property
    def live_adapters(self) -> tuple[LiveAdapter, ...]:
        return tuple(
            LiveAdapter(each.name, sha256(each.uri.encode()).hexdigest()[:8], self.locate(each.uri).location)
            for each in (self.spec.model.adapters if self.loads_adapters_live else ())
        )

    @property
    def downloads(self) -> bool:
        return self.loads_adapters_live or any(Source.of(uri).hub for _, uri in self.uris())

    @property
    def default_served_name(self) -> str:
        return self.source.location if self.source.hub else self.name

    @property
    def served_name(self) -> str:
        return self.spec.model.name or self.default_served_name

    @property
    def transfer(self) -> Transfer | None:
        """The transfer in effect: a prefill pool always has one."""
        return (self.spec.kv.transfer or Transfer()) if self.spec.prefill else None

    @property
    def connector(self) -> str | None:
        """Kept for programs that call `parse`. It assumes the default engine: `Engine.connector` does not."""
        if self.transfer is None:
            return None
        on_ascend = self.vendor("decode") == "ascend" and "mooncake" in self.connectors
        return self.transfer.connector or ("mooncake" if on_ascend else self.connectors[0])

    def pool(self, role: Role) -> Pool:
        pool = self.spec.prefill if role == "prefill" else self.spec.decode
        if pool is None:
            raise KeyError(role)
        return pool

    def gpu(self, role: Role) -> Gpu:
        """The pool's keys over the service's. A pool that names another vendor starts afresh."""
        own = self.pool(role).gpu
        if own.vendor and own.vendor != (self.spec.gpu.vendor or DEFAULT_VENDOR):
            return own
        update = own.model_dump(exclude_none=True)
        if own.resource or own.claim_template:  # two ways to ask for the same thing
            update |= {"resource": own.resource, "claim_template": own.claim_template}
        return self.spec.gpu.model_copy(update=update)

    def gpu_path(self, role: Role, key: str) -> str:
        """The path at which a key of the pool's `gpu` was stated."""
        own = self.pool(role).gpu.model_dump(by_alias=True, exclude_none=True)
        return f"spec.{role}.gpu.{key}" if key in own else f"spec.gpu.{key}"

    def vendor(self, role: Role) -> Vendor:
        return self.gpu(role).vendor or DEFAULT_VENDOR

    def gpu_count(self, role: Role) -> int:
        return self.gpu(role).count or self.pool(role).parallelism.gpus_per_pod

    def gpus(self, role: Role) -> dict[str, int]:
        """What one pod has, by resource name, even if it gets them by a claim. Empty on a CPU."""
        gpu, vendor = self.gpu(role), self.vendor(role)
        return {} if vendor == "none" else {gpu.resource or GPU_RESOURCES[vendor]: self.gpu_count(role)}

    def stated_offload(self, role: Role) -> Offload:
        """The pool's keys over the service's. `cpu` and `blocks` are one setting in two units."""
        base, own = self.spec.kv.offload, self.pool(role).offload
        update = {name: value for name, value in own if value is not None} | {"extra": base.extra | own.extra}
        if own.cpu is not None or own.blocks is not None:
            update |= {"cpu": own.cpu, "blocks": own.blocks}
        return base.model_copy(update=update)

    def offload(self, role: Role) -> Offload | None:
        """The offload in effect."""
        offload = self.stated_offload(role)
        return offload if offload.blocks or amount(offload.cpu or 0) else None

    def offload_path(self, role: Role, key: str) -> str:
        """The path at which a key of the pool's `offload` was stated."""
        own = self.pool(role).offload.model_dump(by_alias=True, exclude_defaults=True)
        return f"spec.{role}.offload.{key}" if key in own else f"spec.kv.offload.{key}"

    def rollout_budget(self, role: str) -> tuple[int, int | None]:
        """maxSurge and maxUnavailable: the pool's over the service's. The pool may have left the spec."""
        pool = self.spec.prefill if role == "prefill" else self.spec.decode
        own, common = pool.rollout if pool else Budget(), self.spec.rollout
        surge = common.max_surge if own.max_surge is None else own.max_surge
        unavailable = common.max_unavailable if own.max_unavailable is None else own.max_unavailable
        return 1 if surge is None else surge, unavailable

    @property
    def targets(self) -> Targets | None:
        """In seconds."""
        stated = self.spec.targets
        if stated.first_token is None and stated.per_token is None:
            return None
        return Targets(seconds(stated.first_token or 0), seconds(stated.per_token or 0))

    @property
    def rollout_deadline(self) -> float:
        """In seconds."""
        if (stated := self.spec.rollout.deadline) is not None:
            return seconds(stated)
        return seconds(self.spec.health.startup_timeout) + _DEADLINE_MARGIN

    def env(self, role: Role) -> list[EnvVar]:
        return list({entry.name: entry for entry in (*self.spec.engine.env, *self.pool(role).env)}.values())

    def arg_lists(self) -> Iterator[tuple[str, list[str]]]:
        """Each list of arguments, with its path."""
        yield "spec.engine.args", self.spec.engine.args
        for role in self.roles:
            yield f"spec.{role}.args", self.pool(role).args

    def option_sets(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each mapping of options, with its path."""
        yield "spec.engine.options", self.spec.engine.options
        for role in self.roles:
            yield f"spec.{role}.options", self.pool(role).options

    def env_entries(self) -> Iterator[tuple[str, EnvVar]]:
        """Each stated variable, with its path."""
        lists = {"engine": self.spec.engine.env} | {role: self.pool(role).env for role in self.roles}
        for owner, entries in lists.items():
            for index, entry in enumerate(entries):
                yield f"spec.{owner}.env[{index}]", entry
