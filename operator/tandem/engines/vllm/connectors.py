"""vLLM's KV connectors: the settings, variables and rules of each."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Final

from tandem.api.core import EnvVar
from tandem.api.faults import Fault, warning
from tandem.api.names import Role
from tandem.api.service import Service
from tandem.api.spec import Transfer
from tandem.engines.connector import Connector, select
from tandem.engines.interface import pod_ip
from tandem.engines.vllm.chain import Config, connector_config
from tandem.engines.vllm.release import release
from tandem.units import seconds

_FIELD: Final = "spec.kv.transfer.connector"
_NIXL_PORT: Final = 5600  # one per data-parallel rank from here
_MOONCAKE_PORT: Final = 36000  # one per chip from here, above the random ports of a node with 16 chips
_BOOTSTRAP_PORT: Final = 8998  # of MooncakeConnector's prefill. Its other ports are random
_BOOTSTRAP_VARIABLE: Final = "VLLM_MOONCAKE_BOOTSTRAP_PORT"
_MOONCAKE_HOLD_SECONDS: Final = 480


class VllmConnector(Connector, ABC):
    @abstractmethod
    def config(self, service: Service, role: Role, transfer: Transfer) -> Config:
        """Its object in --kv-transfer-config."""

    @abstractmethod
    def env(self, transfer: Transfer) -> list[EnvVar]: ...

    @abstractmethod
    def tensor_mismatch(self, prefill: int, decode: int) -> tuple[str, str] | None:
        """Why pools of these tensor sizes cannot exchange blocks, and the fix. None if they can."""

    def ports(self, service: Service, role: Role) -> range:
        """Those that KV events must keep clear of."""
        return range(0)

    def wire_options(self) -> dict[str, object]:
        """What the sidecars must be told of it."""
        return {}


class Nixl(VllmConnector):
    def config(self, service: Service, role: Role, transfer: Transfer) -> Config:
        lease = {"kv_lease_duration": self.lease(transfer)}
        config = connector_config("NixlConnector", _kv_role(role), lease, transfer.extra)
        return config | ({"kv_buffer_device": "cpu"} if service.vendor(role) == "none" else {})

    def env(self, transfer: Transfer) -> list[EnvVar]:
        return [
            pod_ip("VLLM_NIXL_SIDE_CHANNEL_HOST"),  # the address that prefill gives decode
            # NIXL moves a Mamba or linear layer's state only in this layout. Other layers do not read it.
            EnvVar(name="VLLM_SSM_CONV_STATE_LAYOUT", value="DS"),
        ]

    def tensor_mismatch(self, prefill: int, decode: int) -> tuple[str, str] | None:
        return _unless_one_divides("NIXL", prefill, decode)

    def ports(self, service: Service, role: Role) -> range:
        return range(_NIXL_PORT, _NIXL_PORT + service.pool(role).parallelism.data)

    def faults(self, service: Service) -> Iterator[Fault]:
        if all(service.vendor(role) == "ascend" for role in service.roles):
            yield Fault(_FIELD, "vllm-ascend has no NIXL connector", "remove the field, which gives mooncake")
        if service.pool("prefill").parallelism.pipeline > 1 and release(service) < (0, 35):
            # 0.33 pulls from the first stage alone, and 0.35 from all. For 0.34 it is uncertain.
            report = Fault if release(service) < (0, 34) else warning
            reason = f"NIXL in vLLM {service.engine_version} is not known to read more than the first stage"
            yield report("spec.prefill.parallelism.pipeline", reason, "use tensor instead, or vLLM 0.35")


class Mooncake(VllmConnector):
    """vLLM's own, whose prefill lists its workers on a bootstrap server and writes into decode's memory."""

    def config(self, service: Service, role: Role, transfer: Transfer) -> Config:
        return connector_config("MooncakeConnector", _kv_role(role), {}, transfer.extra)

    def env(self, transfer: Transfer) -> list[EnvVar]:
        return [EnvVar(name=_BOOTSTRAP_VARIABLE, value=str(_BOOTSTRAP_PORT)), _mooncake_hold(transfer)]

    def tensor_mismatch(self, prefill: int, decode: int) -> tuple[str, str] | None:
        return _unless_one_divides("Mooncake", prefill, decode)

    def ports(self, service: Service, role: Role) -> range:
        return range(_BOOTSTRAP_PORT, _BOOTSTRAP_PORT + (role == "prefill"))

    def wire_options(self) -> dict[str, object]:
        return {"mooncake-port": _BOOTSTRAP_PORT}

    def faults(self, service: Service) -> Iterator[Fault]:
        use_nixl, version = "remove the field, which gives nixl", release(service)
        if any(service.vendor(role) in ("none", "intel") for role in service.roles):
            yield Fault(_FIELD, "vLLM has Mooncake only for NVIDIA's and AMD's GPUs", use_nixl)
        if version < (0, 23):
            yield Fault(_FIELD, "Tandem follows MooncakeConnector as it is since vLLM 0.23", use_nixl)
        shape = service.pool("prefill").parallelism
        for name, size, reason in (
            ("pipeline", shape.pipeline, "Mooncake is not known to send from pipeline stages"),
            ("data", shape.data, "Mooncake must name prefill's rank, which not every route is known to take"),
        ):
            if size > 1 and version < (0, 33):
                path = f"spec.prefill.parallelism.{name}"
                yield Fault(path, f"{reason} before vLLM 0.33", "use that version or a later one")
        own_server = f"the sidecars ask prefill's own bootstrap server, on port {_BOOTSTRAP_PORT}"
        if service.transfer and "bootstrap_server_address" in service.transfer.extra:
            yield Fault("spec.kv.transfer.extra.bootstrap_server_address", own_server, "remove it")
        for path, entry in service.env_entries():
            if entry.name == _BOOTSTRAP_VARIABLE and entry.value != str(_BOOTSTRAP_PORT):
                yield Fault(path, own_server, "remove it")


class AscendMooncake(VllmConnector):
    """vllm-ascend's Mooncake connector, which tells each pool the parallelism of both."""

    def config(self, service: Service, role: Role, transfer: Transfer) -> Config:
        shapes: Config = {}
        for each in service.roles:
            shape = service.pool(each).parallelism
            shapes[each] = {"dp_size": shape.data, "tp_size": shape.tensor}
            if shape.pipeline > 1:
                shapes[each]["pp_size"] = shape.pipeline
        config = connector_config("MooncakeConnectorV1", _kv_role(role), shapes, transfer.extra)
        return config | {"kv_port": _MOONCAKE_PORT}

    def env(self, transfer: Transfer) -> list[EnvVar]:
        return [_mooncake_hold(transfer)]

    def tensor_mismatch(self, prefill: int, decode: int) -> tuple[str, str] | None:
        return ("Mooncake needs it to divide that", "choose a divisor") if prefill % decode else None

    def kv_identity(self, service: Service) -> dict[str, object]:
        shapes = {role: service.pool(role).parallelism for role in service.roles}
        return super().kv_identity(service) | {"parallelism": shapes}


CONNECTORS: Final = (Nixl("nixl"), Mooncake("mooncake"), AscendMooncake("mooncake", default_on=("ascend",)))


def of(service: Service) -> VllmConnector | None:
    return select(CONNECTORS, service)


def _unless_one_divides(library: str, prefill: int, decode: int) -> tuple[str, str] | None:
    if max(prefill, decode) % min(prefill, decode):
        return f"{library} needs one to divide the other", "change one of them"
    return None


def _mooncake_hold(transfer: Transfer) -> EnvVar:
    """Mooncake renews no lease while decode queues a request, so its own longer hold is the minimum."""
    hold = max(int(seconds(transfer.lease)), _MOONCAKE_HOLD_SECONDS)
    return EnvVar(name="VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT", value=str(hold))


def _kv_role(role: Role) -> str:
    return "kv_producer" if role == "prefill" else "kv_consumer"
