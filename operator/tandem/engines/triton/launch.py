"""From a spec to the processes of one Triton pod: the server on each rank, or the OpenAI front end."""

import json
import re
from typing import Final

from tandem.api.names import Role
from tandem.api.service import Service
from tandem.api.spec import Vendor
from tandem.engines import host
from tandem.engines.flags import stated
from tandem.engines.interface import FILES_MOUNT, Folder, InitStep, Launch, engine_options
from tandem.engines.triton import prepare
from tandem.engines.triton.flags import FLAGS
from tandem.engines.triton.repository import (
    DRAFT,
    ENCODERS,
    MAIN,
    Repository,
    settings,
    tokenizer,
    world_size,
)
from tandem.engines.trtllm import options

GRPC_PORT: Final = Launch.port + 1
METRICS_PORT: Final = Launch.port + 2
KSERVE_PORT: Final = Launch.port + 3  # of the /v2 routes, where the front end has the engine's own
TRTLLM: Final = (1, 2)  # the newest in any image that Tandem knows

_IN_IMAGE: Final = f"/app/{prepare.TEMPLATES}"
_FOLDER: Final = Folder("triton", "/var/lib/tandem/triton")
_SERVER: Final = "tritonserver"
_FRONT_END: Final = ("python3", "/opt/tritonserver/python/openai/openai_frontend/main.py")
# Left alone, mpirun counts the node's cores as slots, and pins each of a few ranks to one core.
_MPIRUN: Final = ("mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none")
# The same for a process that spawns its ranks with no mpirun around it.
_SPAWN_VARIABLES: Final = {
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_rmaps_base_oversubscribe": 1,
}
_NVIDIAS_IMAGE: Final = re.compile(r"(.*/)?tritonserver:[0-9.]+-trtllm-python-py3(@.*)?")
_ORCHESTRATOR: Final = "TRTLLM_ORCHESTRATOR"
_IMAGE_POOL_BYTES: Final = 300_000_000  # an image's embeddings pass between two models on the GPU


def image(version: str, vendor: Vendor) -> str:
    return f"nvcr.io/nvidia/tritonserver:{version}-trtllm-python-py3"


def launch(service: Service, role: Role) -> Launch:
    triton = settings(service)
    templated, openai = triton.repository == "templates", triton.frontend == "openai"
    program, words = (_FRONT_END, _front_end(service)) if openai else _servers(service)
    command, words = ((), [*program, *words]) if _keeps_the_entrypoint(service) else (program, words)
    grpc = {"grpc": GRPC_PORT} if triton.grpc else {}
    wire_options = {
        "model": entry_model(service),
        "inputs": "llmapi" if runs_the_llm_api(service) else "templates",
        "grpc": "true" if triton.grpc else None,
        **({"frontend": "openai", "kserve-port": KSERVE_PORT} if openai else {"metrics-port": METRICS_PORT}),
    }
    return Launch(
        command=command,
        args=words,
        env=host.env(service, **_variables(service), **({} if program == _MPIRUN else _SPAWN_VARIABLES)),
        files=_files(service),
        steps=_steps() if templated else (),
        max_sequences=_max_sequences(service),
        shared_memory=host.shared_memory(service, role),
        memory=host.memory(service, role),
        folders=[*host.folders(service, role), *([_FOLDER] if templated else [])],
        ports=grpc,
        public_ports=grpc,
        sidecar_args=engine_options(wire_options),
    )


def entry_model(service: Service) -> str:
    """The model that takes text, and that the sidecar probes."""
    form = settings(service).repository
    if form == "provided":
        return service.spec.model.name or "ensemble"
    return MAIN if form == "llmapi" else "ensemble"


def served_name(service: Service) -> str:
    """Only a repository that Tandem fills in can be given a model of the service's name."""
    return service.served_name if settings(service).repository == "templates" else entry_model(service)


def runs_the_llm_api(service: Service) -> bool:
    """A prebuilt engine's `tensorrt_llm` takes no text, so an entry model of that name is the LLM API."""
    return entry_model(service) == MAIN


def orchestrates(service: Service) -> bool:
    """Then one server spawns each engine's ranks, which is how several engines share several GPUs."""
    triton = settings(service)
    if runs_the_llm_api(service) or triton.disaggregated:
        return False
    asked = any(each.name == _ORCHESTRATOR and each.value == "1" for each in service.env("decode"))
    several = triton.frontend == "openai" or DRAFT in Repository(service).models
    return asked or (several and service.gpu_count("decode") > 1)


def _keeps_the_entrypoint(service: Service) -> bool:
    """NVIDIA's entrypoint turns on CUDA's forward compatibility and runs its arguments. Others may not."""
    engine = service.spec.engine
    return not engine.command and (not engine.image or bool(_NVIDIAS_IMAGE.fullmatch(engine.image)))


def _repository(service: Service) -> str:
    places = {"llmapi": f"{_IN_IMAGE}/llmapi", "templates": f"{_FOLDER.path}/{prepare.REPOSITORY}"}
    return places.get(settings(service).repository, service.source.location)


def _servers(service: Service) -> tuple[tuple[str, ...], list[str]]:
    """NVIDIA's own launch script leaves the server in the background, so its command line is made here."""
    ranks, llm_api = world_size(service), runs_the_llm_api(service)
    if llm_api and ranks == 1:
        return (_SERVER,), _server(service, 0)
    if llm_api:  # this launcher runs the server on rank 0, and a worker on each of the others
        return _MPIRUN, ["-n", str(ranks), "trtllm-llmapi-launch", _SERVER, *_server(service, 0)]
    if settings(service).disaggregated:
        ranks = 1 + sum(map(len, Repository(service).devices().values()))
    words: list[str] = []
    for rank in range(1 if orchestrates(service) else ranks):
        words += [":", "-n", "1", _SERVER, *_server(service, rank)]
    return _MPIRUN, words[1:]


def _server(service: Service, rank: int) -> list[str]:
    triton, repository = settings(service), Repository(service)
    # The other ranks never finish loading, and so never open these ports.
    words = [
        f"--model-repository={_repository(service)}",
        *(f"--http-address={Launch.host}", f"--http-port={Launch.port}"),
        *(f"--metrics-address={Launch.host}", f"--metrics-port={METRICS_PORT}"),
        f"--grpc-port={GRPC_PORT}" if triton.grpc else "--allow-grpc=false",
        f"--backend-config=python,shm-region-prefix-name=prefix{rank}_",
    ]
    if not runs_the_llm_api(service):  # whose model says through auto-completion whether it streams
        words.append("--disable-auto-complete-config")
    if rank:
        loaded = [name for name in repository.models if name in (*repository.executors, ENCODERS)]
        words += ["--model-control-mode=explicit", *(f"--load-model={name}" for name in loaded)]
    return words + FLAGS.with_users(_memory_flags(service, rank), service, "decode")


def _memory_flags(service: Service, rank: int) -> list[str]:
    """As in NVIDIA's script. Left alone, an orchestrator takes a CUDA context and a pool on every GPU."""
    flags, pools = list[str](), dict[int, int]()
    if orchestrates(service):
        flags = ["--pinned-memory-pool-byte-size=0", "--enable-peer-access=false"]
        pools = dict.fromkeys(range(service.gpu_count("decode")), 0)
    if rank == 0 and ENCODERS in Repository(service).models:
        pools[0] = _IMAGE_POOL_BYTES
    return flags + [f"--cuda-memory-pool-byte-size={gpu}:{size}" for gpu, size in pools.items()]


def _front_end(service: Service) -> list[str]:
    owned = {
        "--model-repository": _repository(service),
        "--tokenizer": tokenizer(service),
        "--host": Launch.host,
        "--openai-port": Launch.port,
        "--enable-kserve-frontends": True,
        "--kserve-http-port": KSERVE_PORT,
        "--kserve-grpc-port": GRPC_PORT,
    }
    return [*stated(owned), *FLAGS.with_users(("--backend", "tensorrtllm"), service, "decode")]


def _variables(service: Service) -> dict[str, object]:
    triton = settings(service)
    if triton.repository == "llmapi":
        return {"LLM_CONFIG_PATH": f"{FILES_MOUNT}/model.yaml"}
    if triton.disaggregated:
        return {_ORCHESTRATOR: 1, "TRTLLM_ORCHESTRATOR_SPAWN_PROCESSES": 0, "TRTLLM_USE_MPI_KVCACHE": 1}
    return {_ORCHESTRATOR: 1} if orchestrates(service) else {}


def _files(service: Service) -> dict[str, str]:
    form = settings(service).repository
    if form == "templates":
        return {"repository.json": json.dumps(Repository(service).plan(), sort_keys=True)}
    if form == "provided":
        return {}
    own = {"model": service.source.location, "backend": "pytorch", "triton_config": {"max_batch_size": 0}}
    values = options.merged(
        {"triton_config": {"decoupled": True}}, options.options(service, "decode", TRTLLM), own
    )
    return {"model.yaml": options.text(values)}


def _steps() -> list[InitStep]:
    """The image has the templates and no way to rename a model, so Tandem's own program fills a copy."""
    plan = f"{FILES_MOUNT}/repository.json"
    fill = ("tandem", "prepare", "--engine", "triton", "--plan", plan, "--folder", _FOLDER.path)
    return [
        InitStep("copy", ("cp", "-R", _IN_IMAGE, _FOLDER.path), _FOLDER, in_engine_image=True),
        InitStep("prepare", fill, _FOLDER),
    ]


def _max_sequences(service: Service) -> int | None:
    if settings(service).repository != "templates":
        return options.max_sequences(service, "decode")
    size = Repository(service).values("ensemble")["triton_max_batch_size"]
    return int(size) if size.isdecimal() and len(size) < 10 else None
