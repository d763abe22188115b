"""A parsed InferenceService, and the values that follow from its spec whatever the engine."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Final

from tandem.api.core import EnvVar
from tandem.api.names import ROLES, Role
from tandem.api.spec import Gpu, Pool, Spec, Transfer, Vendor

MODEL_MOUNT: Final = "/mnt/model"
DEFAULT_VENDOR: Final[Vendor] = "nvidia"
GPU_RESOURCES: Final = {"nvidia": "nvidia.com/gpu", "amd": "amd.com/gpu", "intel": "gpu.intel.com/i915"}


@dataclass(frozen=True)
class Source:
    """Where a model is."""

    location: str  # a Hugging Face repository, or a path in the engine's container
    hub: bool = False
    claim: str | None = None  # mounted at MODEL_MOUNT

    @classmethod
    def of(cls, uri: str) -> "Source":
        scheme, _, rest = uri.partition("://")
        if scheme == "pvc":
            claim, _, path = rest.partition("/")
            return cls(f"{MODEL_MOUNT}/{path}".rstrip("/"), claim=claim)
        return cls(rest, hub=scheme == "hf")


@dataclass(frozen=True)
class Service:
    name: str
    namespace: str
    spec: Spec
    uid: str = ""
    annotations: Mapping[str, str] = field(default_factory=dict)
    engine_version: str = ""  # resolved by render.check

    @property
    def roles(self) -> tuple[Role, ...]:
        return ROLES if self.spec.prefill else ("decode",)

    @property
    def source(self) -> Source:
        return Source.of(self.spec.model.uri)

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
        return self.spec.gpu.model_copy(update=own.model_dump(exclude_none=True))

    def gpu_path(self, role: Role, key: str) -> str:
        """The path at which a key of the pool's `gpu` was stated."""
        own = self.pool(role).gpu.model_dump(by_alias=True, exclude_none=True)
        return f"spec.{role}.gpu.{key}" if key in own else f"spec.gpu.{key}"

    def vendor(self, role: Role) -> Vendor:
        return self.gpu(role).vendor or DEFAULT_VENDOR

    def gpus(self, role: Role) -> dict[str, int]:
        """What one pod asks for, by resource name. Empty on a CPU."""
        gpu, vendor = self.gpu(role), self.vendor(role)
        return {} if vendor == "none" else {gpu.resource or GPU_RESOURCES[vendor]: gpu.count or 1}

    def env(self, role: Role) -> list[EnvVar]:
        return list({entry.name: entry for entry in (*self.spec.engine.env, *self.pool(role).env)}.values())

    def arg_lists(self) -> Iterator[tuple[str, list[str]]]:
        """Each list of arguments, with its path."""
        yield "spec.engine.args", self.spec.engine.args
        for role in self.roles:
            yield f"spec.{role}.args", self.pool(role).args

    def env_entries(self) -> Iterator[tuple[str, EnvVar]]:
        """Each stated variable, with its path."""
        lists = {"engine": self.spec.engine.env} | {role: self.pool(role).env for role in self.roles}
        for owner, entries in lists.items():
            for index, entry in enumerate(entries):
                yield f"spec.{owner}.env[{index}]", entry
