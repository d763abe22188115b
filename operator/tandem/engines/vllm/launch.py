"""From a spec to the command line and variables of `vllm serve`."""

import json
from typing import Final

from tandem.api.core import EnvVar
from tandem.api.names import Role
from tandem.api.service import Service
from tandem.api.spec import Vendor
from tandem.engines import host
from tandem.engines.flags import stated
from tandem.engines.images import is_official
from tandem.engines.interface import (
    CACHE_MOUNT,
    FILES_MOUNT,
    LEADER_VARIABLE,
    RANK_VARIABLE,
    Expanded,
    Launch,
    cpu_threads,
    engine_options,
    pod_ip,
)
from tandem.engines.streaming import Streamer
from tandem.engines.vllm import connectors, extras, kv_config, memory, speculation
from tandem.engines.vllm.flags import FLAGS, PREFIX_CACHING
from tandem.engines.vllm.release import release
from tandem.units import quantity

# Left alone, vLLM on a CPU takes most of the node's memory for its cache.
CPU_KV_CACHE_BYTES: Final = 1 << 30

# With several API servers, each gives up on the engines after ten minutes. That time-out is the sidecar's.
_READY_TIMEOUT_SECONDS: Final = 7 * 24 * 3600
SERVER_COUNT: Final = "--api-server-count"
RUNTIME_ADAPTERS: Final = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"
_PROGRAM: Final = ("vllm", "serve")
_IMAGE_SUFFIXES: Final = {"nvidia": "", "amd": "-rocm", "intel": "-xpu", "none": "-cpu"}
# The oldest releases whose images are known to hold the Run:ai Model Streamer for all three clouds.
_STREAMER_SINCE: Final = {"nvidia": (0, 23), "amd": (0, 23), "none": (0, 33)}


def image(version: str, vendor: Vendor) -> str:
    if vendor == "ascend":
        return f"quay.io/ascend/vllm-ascend:v{version}"
    return f"vllm/vllm-openai{_IMAGE_SUFFIXES[vendor]}:v{version}"


def _image_with_streamer(service: Service, role: Role) -> str | None:
    since = _STREAMER_SINCE.get(service.vendor(role))
    return image("", service.vendor(role)).partition(":")[0] if since and release(service) >= since else None


STREAMER: Final = Streamer(FLAGS, _image_with_streamer)


def launch(service: Service, role: Role) -> Launch:
    model, kv, batching = service.spec.model, service.spec.kv, service.pool(role).batching
    shape = service.pool(role).parallelism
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
        PREFIX_CACHING: kv.prefix_caching,
        "--gpu-memory-utilization": service.gpu(role).memory_fraction,
        "--max-num-seqs": batching.max_sequences,
        "--max-num-batched-tokens": batching.max_tokens,
        "--enable-chunked-prefill": batching.chunked_prefill,
        "--kv-transfer-config": extras.compact(kv_config.transfer_config(service, role)),
        "--kv-events-config": extras.compact(kv_config.events_config(service)),
        "--quantization": model.quantization,
        "--tensor-parallel-size": shape.tensor if shape.tensor > 1 else None,
        "--pipeline-parallel-size": shape.pipeline if shape.pipeline > 1 else None,
        "--data-parallel-size": shape.data if shape.data > 1 else None,
        "--enable-expert-parallel": shape.expert or None,
        **speculation.flags(service),
    }
    # Older parsers have no --no- forms. Prefix caching is off by default there.
    if release(service) < (0, 8, 5) and batching.chunked_prefill is False:
        owned["--enable-chunked-prefill"] = "False"
    if release(service) < (0, 6, 6) and kv.prefix_caching is False:
        owned[PREFIX_CACHING] = None
    if FLAGS.in_pool(service, role, PREFIX_CACHING) is not None:
        owned[PREFIX_CACHING] = None
    others = FLAGS.with_users(stated(_defaults(service, role)), service, role)
    nodes, files = _nodes(service, role, FLAGS.value(others, SERVER_COUNT))
    others = FLAGS.without(others, SERVER_COUNT) if nodes else others
    command, program = ((), _PROGRAM) if _needs_its_entrypoint(service, role) else (_PROGRAM, ())
    request, location = memory.request(service, role), STREAMER.location(service, role, model.uri)
    wire_options = connector.wire_options() if (connector := connectors.of(service)) else {}
    priority = {"priority": "true" if FLAGS.value(others, "--scheduling-policy") == "priority" else None}
    live = {"live-adapters": "true" if service.loads_adapters_live else None}
    return Launch(
        command=command,
        args=(*program, location, *stated(owned), *nodes, *extras.words(service), *others),
        files=files,
        env=[*_env(service, role), *STREAMER.env(service, role)],
        streamed=STREAMER.uris(service, role),
        max_sequences=batching.max_sequences,
        shared_memory=quantity(memory.shared_memory(service, role)),
        memory=quantity(request) if request else None,
        on_start=kv_config.tier_cleanup_command(service, role),
        folders=host.folders(service, role),
        ports={"kv-events": kv.events.port} if kv.events.enabled else {},
        sidecar_args=(*_raw_embeddings(service, role), *engine_options({**wire_options, **priority, **live})),
    )


def _needs_its_entrypoint(service: Service, role: Role) -> bool:
    """vllm-ascend's image loads CANN's variables there, and then runs its arguments."""
    engine = service.spec.engine
    return (
        service.vendor(role) == "ascend" and is_official(engine.image, "vllm-ascend") and not engine.command
    )


def _raw_embeddings(service: Service, role: Role) -> tuple[str, ...]:
    """A KV role makes vLLM accept tensors in place of images, though its user never asked for that."""
    if not kv_config.transfer_config(service, role):
        return ()
    is_asked_for = FLAGS.in_args(service, role, "--enable-mm-embeds") is not None
    return "--raw-embeddings", "allow" if is_asked_for else "refuse"


def _defaults(service: Service, role: Role) -> dict[str, object]:
    """Flags that `args` may state differently."""
    version = release(service)
    flags = extras.defaults(service)
    if version >= (0, 8, 5):
        flags["--enable-prompt-tokens-details"] = True
    if version >= (0, 16):
        flags["--disable-access-log-for-endpoints"] = "/health,/metrics"
    if service.loads_adapters_live and service.pool(role).parallelism.data > 1:
        flags[SERVER_COUNT] = 1  # each would have its own list of adapters, so vLLM refuses more
    if service.vendor(role) == "none":
        flags["--enforce-eager"] = True  # compiling takes a small machine many minutes
        if version >= (0, 11) and all(entry.name != "VLLM_CPU_KVCACHE_SPACE" for entry in service.env(role)):
            flags["--kv-cache-memory-bytes"] = CPU_KV_CACHE_BYTES
    return flags


def _nodes(service: Service, role: Role, servers: str | None) -> tuple[list[str], dict[str, str]]:
    """All pods of a replica share one command line, so what differs by rank is in a file for each."""
    nodes = service.pool(role).parallelism.nodes
    if nodes == 1:
        return [], {}
    words = [
        *("--nnodes", str(nodes), "--node-rank", Expanded(f"$({RANK_VARIABLE})")),
        *("--master-addr", Expanded(f"$({LEADER_VARIABLE})")),
        *("--config", Expanded(f"{FILES_MOUNT}/node-$({RANK_VARIABLE}).yaml")),
    ]
    # A worker has no API server, and exits if it is given a count of them.
    leader = json.dumps({SERVER_COUNT[2:]: servers} if servers else {}) + "\n"
    return words, {f"node-{rank}.yaml": "headless: true\n" if rank else leader for rank in range(nodes)}


def _env(service: Service, role: Role) -> list[EnvVar]:
    shared = host.shares_its_cache(service)
    env = [
        EnvVar(name="VLLM_HTTP_TIMEOUT_KEEP_ALIVE", value=str(host.KEEP_ALIVE_SECONDS)),
        pod_ip("VLLM_HOST_IP"),
        *host.env(
            service,
            HF_MODULES_CACHE=host.MODULES_CACHE if shared else None,
            # vLLM rewrites its compile cache's index in place, and does not start on half of one.
            VLLM_CACHE_ROOT=None if shared else f"{CACHE_MOUNT}/vllm",
        ),
    ]
    if release(service) >= (0, 14):
        env.append(EnvVar(name="VLLM_ENGINE_READY_TIMEOUT_S", value=str(_READY_TIMEOUT_SECONDS)))
    if service.loads_adapters_live:  # only the sidecar reaches the routes that this adds
        env.append(EnvVar(name=RUNTIME_ADAPTERS, value="1"))
    offload = service.offload(role)
    if service.spec.kv.connectors or (offload and offload.disk and release(service) < (0, 29)):
        env.append(EnvVar(name="PYTHONHASHSEED", value="0"))  # or no other process finds this one's blocks
    if service.transfer and (connector := connectors.of(service)):
        env += connector.env(service.transfer)
    if service.vendor(role) == "none":
        # Every engine on a node would pin its threads to the same cores.
        env.append(EnvVar(name="VLLM_CPU_OMP_THREADS_BIND", value="nobind"))
        if threads := cpu_threads(service.pool(role)):
            env.append(EnvVar(name="OMP_NUM_THREADS", value=str(threads)))
    return env
