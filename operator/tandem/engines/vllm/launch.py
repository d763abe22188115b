"""From a spec to the command line and variables of `vllm serve`."""

import json
import re
from typing import Any, Final

from tandem.api.core import EnvVar
from tandem.api.names import Role
from tandem.api.service import Service
from tandem.api.spec import Vendor
from tandem.api.units import seconds
from tandem.engines.flags import stated
from tandem.engines.interface import Launch, cpu_threads, hub_token, pod_ip
from tandem.engines.vllm.flags import FLAGS

# Above the time for which a sidecar keeps an idle connection, so that the engine never closes one first.
KEEP_ALIVE_SECONDS: Final = 75
# Left alone, vLLM on a CPU takes most of the node's memory for its cache.
CPU_KV_CACHE_BYTES: Final = 1 << 30

_IMAGE_SUFFIXES: Final = {"nvidia": "", "amd": "-rocm", "intel": "-xpu", "none": "-cpu"}


def image(version: str, vendor: Vendor) -> str:
    return f"vllm/vllm-openai{_IMAGE_SUFFIXES[vendor]}:v{version}"


def release(service: Service) -> tuple[int, ...]:
    """The version as numbers, to compare."""
    return tuple(int(number) for number in re.findall("[0-9]+", service.engine_version)[:3])


def launch(service: Service, role: Role) -> Launch:
    model, kv, batching = service.spec.model, service.spec.kv, service.pool(role).batching
    connector = _transfer_config(service, role)
    owned = {
        "--host": Launch.host,
        "--port": Launch.port,
        "--served-model-name": service.served_name,
        "--revision": model.revision,
        "--max-model-len": model.max_length,
        "--dtype": model.dtype,
        "--trust-remote-code": model.trust_remote_code or None,
        "--kv-cache-dtype": kv.dtype,
        "--block-size": kv.block_size,
        "--enable-prefix-caching": kv.prefix_caching,
        "--gpu-memory-utilization": service.gpu(role).memory_fraction,
        "--max-num-seqs": batching.max_sequences,
        "--max-num-batched-tokens": batching.max_tokens,
        "--enable-chunked-prefill": batching.chunked_prefill,
        "--kv-transfer-config": json.dumps(connector, separators=(",", ":")) if connector else None,
    }
    others = FLAGS.with_users(stated(_defaults(service, role)), service, role)
    return Launch(
        command=("vllm", "serve"),
        args=(service.source.location, *stated(owned), *others),
        env=_env(service, role),
        max_sequences=batching.max_sequences,
        shared_memory="1Gi",
    )


def _defaults(service: Service, role: Role) -> dict[str, object]:
    """Flags that `args` may state differently."""
    version = release(service)
    flags: dict[str, object] = {}
    if version >= (0, 8, 5):
        flags["--enable-prompt-tokens-details"] = True
    if version >= (0, 16):
        flags["--disable-access-log-for-endpoints"] = "/health,/metrics"
    if service.vendor(role) == "none":
        flags["--enforce-eager"] = True  # compiling takes a small machine many minutes
        if version >= (0, 11) and all(entry.name != "VLLM_CPU_KVCACHE_SPACE" for entry in service.env(role)):
            flags["--kv-cache-memory-bytes"] = CPU_KV_CACHE_BYTES
    return flags


def _transfer_config(service: Service, role: Role) -> dict[str, Any] | None:
    transfer = service.transfer
    if transfer is None:
        return None
    extra = {"kv_lease_duration": int(seconds(transfer.lease))} | transfer.extra
    config: dict[str, Any] = {
        "kv_connector": "NixlConnector",
        "kv_role": "kv_producer" if role == "prefill" else "kv_consumer",
        "kv_connector_extra_config": dict(sorted(extra.items())),
    }
    if role == "decode":
        # Recomputing would hide a broken path from the sidecar, which falls back by itself.
        config["kv_load_failure_policy"] = "fail"
    if service.vendor(role) == "none":
        config["kv_buffer_device"] = "cpu"
    return config


def _env(service: Service, role: Role) -> list[EnvVar]:
    env = [
        EnvVar(name="VLLM_HTTP_TIMEOUT_KEEP_ALIVE", value=str(KEEP_ALIVE_SECONDS)),
        pod_ip("VLLM_HOST_IP"),
        *hub_token(service),
    ]
    if service.transfer:
        env.append(pod_ip("VLLM_NIXL_SIDE_CHANNEL_HOST"))  # what prefill tells decode to dial
    if service.vendor(role) == "none":
        # Every engine on a node would pin its threads to the same cores.
        env.append(EnvVar(name="VLLM_CPU_OMP_THREADS_BIND", value="nobind"))
        if threads := cpu_threads(service.pool(role)):
            env.append(EnvVar(name="OMP_NUM_THREADS", value=str(threads)))
    return env
