"""From a spec to the command line and variables of SGLang's server."""

import json
from collections.abc import Sequence
from typing import Final

from tandem.api.core import EnvVar
from tandem.api.names import Role
from tandem.api.service import Service
from tandem.api.spec import Vendor
from tandem.engines import host
from tandem.engines.connector import Connector, select
from tandem.engines.flags import stated
from tandem.engines.history import order
from tandem.engines.interface import (
    CACHE_MOUNT,
    LEADER_VARIABLE,
    POD_IP,
    RANK_VARIABLE,
    Expanded,
    Launch,
    engine_options,
    pod_ip,
)
from tandem.engines.sglang.flags import FLAGS, NO_CACHE, turns_its_cache_off
from tandem.engines.streaming import Streamer
from tandem.units import amount

BOOTSTRAP_PORT: Final = 8998
RENDEZVOUS_PORT: Final = 20000  # and the next few, below the ports that the kernel hands out
GIGABYTE: Final = 10**9  # the unit of --hicache-size
# For SGLang's own time-outs, which end the server. Compiling can outlast them, so `health` decides instead.
_DAY_SECONDS: Final = 24 * 60 * 60
CONNECTORS: Final = (Connector("nixl"), Connector("mooncake"))  # SGLang has the same names for them
ALGORITHMS: Final = {
    "ngram": "NGRAM",
    "draft": "STANDALONE",
    "eagle": "EAGLE",
    "eagle3": "EAGLE3",
    "mtp": "NEXTN",
}


def image(version: str, vendor: Vendor) -> str:
    return f"lmsysorg/sglang:v{version}"


def _image_with_streamer(service: Service, role: Role) -> str | None:
    has_it = service.vendor(role) == "nvidia" and order(service.engine_version) >= order("0.5.23")
    return "lmsysorg/sglang" if has_it else None


STREAMER: Final = Streamer(FLAGS, _image_with_streamer, takes_drafts=True)


def kv_dtype(service: Service) -> str | None:
    return "fp8_e4m3" if service.spec.kv.dtype == "fp8" else service.spec.kv.dtype


def launch(service: Service, role: Role) -> Launch:
    events = service.spec.kv.events
    words = [
        *stated(derived(service, role)),
        *_adapters(service),
        *_nodes(service, role),
        *FLAGS.with_users(stated(_defaults(service, role)), service, role),
    ]
    return Launch(
        command=("python3", "-m", "sglang.launch_server"),
        args=words,
        host=_address(role),
        env=[*_env(service, role), *STREAMER.env(service, role)],
        streamed=STREAMER.uris(service, role),
        max_sequences=service.pool(role).batching.max_sequences,
        shared_memory=host.shared_memory(service, role),
        memory=host.memory(service, role),
        folders=host.folders(service, role),
        ports={"kv-events": events.port} if events.enabled else {},
        sidecar_args=engine_options(
            {"bootstrap-port": service.transfer and BOOTSTRAP_PORT, "priority": _first_priority(words)}
        ),
    )


def _first_priority(words: Sequence[str]) -> str | None:
    if FLAGS.value(words, "--enable-priority-scheduling") is None:
        return None
    return "highest" if FLAGS.value(words, "--schedule-low-priority-values-first") is None else "lowest"


def derived(service: Service, role: Role) -> dict[str, object]:
    """The flags that fields decide. None renders nothing."""
    model, kv, connector = service.spec.model, service.spec.kv, select(CONNECTORS, service)
    events = {"publisher": "zmq", "endpoint": f"tcp://*:{kv.events.port}", "topic": kv.events.topic}
    return {
        "--model-path": STREAMER.location(service, role, model.uri),
        "--host": _address(role),
        "--port": Launch.port,
        "--served-model-name": service.served_name,
        "--enable-metrics": True,
        "--revision": model.revision,
        "--is-embedding": model.is_pooling or None,
        "--context-length": model.length,
        "--dtype": model.dtype,
        "--quantization": model.quantization,
        "--trust-remote-code": model.trust_remote_code or None,
        "--grammar-backend": service.spec.engine.structured_output,
        "--kv-cache-dtype": kv_dtype(service),
        "--page-size": kv.block_size,
        NO_CACHE: (kv.prefix_caching is False and not turns_its_cache_off(service, role)) or None,
        "--kv-events-config": json.dumps(events) if kv.events.enabled else None,
        "--mem-fraction-static": service.gpu(role).memory_fraction,
        "--disaggregation-mode": service.transfer and role,
        "--disaggregation-transfer-backend": connector and connector.name,
        "--disaggregation-bootstrap-port": BOOTSTRAP_PORT if role == "prefill" else None,
        **_batching(service, role),
        **_parallelism(service, role),
        **_tiers(service, role),
        **_speculation(service, role),
    }


def _address(role: Role) -> str:
    """Decode calls prefill's bootstrap server, which binds this address too."""
    return POD_IP if role == "prefill" else Launch.host


def _batching(service: Service, role: Role) -> dict[str, object]:
    pool = service.pool(role)
    sequences, tokens = pool.batching.max_sequences, pool.batching.max_tokens
    return {
        # Each copy of the model has this limit. Attention groups divide it among themselves.
        "--max-running-requests": sequences and -(-sequences // pool.parallelism.data),
        "--chunked-prefill-size": -1 if pool.batching.chunked_prefill is False else tokens,
        "--max-prefill-tokens": tokens,
    }


def _parallelism(service: Service, role: Role) -> dict[str, object]:
    shape = service.pool(role).parallelism
    sizes = {
        "--tp-size": shape.tensor,
        "--pp-size": shape.pipeline,
        "--dp-size": shape.data,
        "--attn-dp-size": shape.attention_data,
        "--ep-size": shape.tensor if shape.expert else 1,
    }
    flags: dict[str, object] = {flag: size for flag, size in sizes.items() if size > 1}
    # Otherwise only the first group's load and progress are reported.
    return flags | {"--enable-metrics-for-all-schedulers": shape.attention_data > 1 or None}


def _tiers(service: Service, role: Role) -> dict[str, object]:
    offload = service.offload(role)
    if offload is None:
        return {}
    extra = json.dumps(offload.extra, sort_keys=True) if offload.extra else None
    return {
        "--enable-hierarchical-cache": True,
        "--hicache-size": host.tier_per_gpu(service, role) // GIGABYTE,
        "--hicache-storage-backend": offload.disk and "file",
        "--hicache-storage-backend-extra-config": extra,
    }


def _speculation(service: Service, role: Role) -> dict[str, object]:
    speculative = service.spec.engine.speculative
    if speculative is None:
        return {}
    flags: dict[str, object] = {
        "--speculative-algorithm": ALGORITHMS.get(speculative.method),
        "--speculative-draft-model-path": speculative.model
        and STREAMER.location(service, role, speculative.model),
    }
    if speculative.method == "ngram":  # this count includes the last accepted token
        return flags | {"--speculative-num-draft-tokens": speculative.tokens + 1}
    return flags | {"--speculative-num-steps": speculative.tokens}


def _defaults(service: Service, role: Role) -> dict[str, object]:
    """Flags that `args` may state differently."""
    flags: dict[str, object] = {"--enable-cache-report": True}
    shape = service.pool(role).parallelism
    if shape.data == 1:  # among whole copies, SGLang's watchdog finds the one that hangs
        flags["--watchdog-timeout"] = _DAY_SECONDS
    if shape.gpus > 1:  # a rank waits for the other pods, and for the rank that compiles
        flags["--dist-timeout"] = _DAY_SECONDS
    if service.vendor(role) == "none":
        flags["--device"] = "cpu"
    # One chain of proposals, not a tree.
    if (speculative := service.spec.engine.speculative) and speculative.method == "ngram":
        flags["--speculative-ngram-max-bfs-breadth"] = 1
    elif speculative:
        flags |= {"--speculative-eagle-topk": 1, "--speculative-num-draft-tokens": speculative.tokens + 1}
    return flags


def _adapters(service: Service) -> list[str]:
    paths = [f"{each.name}={service.locate(each.uri).location}" for each in service.spec.model.adapters]
    return ["--enable-lora", "--lora-paths", *paths] if paths else []


def _nodes(service: Service, role: Role) -> list[str]:
    nodes = service.pool(role).parallelism.nodes
    if nodes == 1:
        return []
    return [
        *("--nnodes", str(nodes), "--node-rank", Expanded(f"$({RANK_VARIABLE})")),
        *("--dist-init-addr", Expanded(f"$({LEADER_VARIABLE}):{RENDEZVOUS_PORT}")),
    ]


def _env(service: Service, role: Role) -> list[EnvVar]:
    offload = service.offload(role)
    disk = offload.disk if offload else None
    # Each GPU's process evicts its own files. A tenth stays free, since a full emptyDir evicts the pod.
    max_bytes = disk and disk.size and int(amount(disk.size)) * 9 // 10 // service.gpu_count(role)
    variables = host.env(
        service,
        SGLANG_TIMEOUT_KEEP_ALIVE=host.KEEP_ALIVE_SECONDS,
        SGLANG_WARMUP_TIMEOUT=_DAY_SECONDS,
        # Its compilers are not known to be safe from another pod's.
        SGLANG_CACHE_DIR=None if host.shares_its_cache(service) else f"{CACHE_MOUNT}/sglang",
        SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR=disk and host.DISK_TIER_MOUNT,
        SGLANG_HICACHE_FILE_BACKEND_MAX_SIZE=max_bytes,
    )
    return [pod_ip("SGLANG_HOST_IP"), *variables]
