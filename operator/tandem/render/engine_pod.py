"""The pod of one pool: the engine, and the sidecar in front of it."""

from collections.abc import Sequence
from typing import Final

from tandem.api import names
from tandem.api.core import EnvVar
from tandem.api.names import Role
from tandem.api.service import PRODUCT_LABELS, Service
from tandem.engines.catalog import ENGINES
from tandem.engines.interface import (
    FILES_MOUNT,
    LEADER_VARIABLE,
    POD_IP,
    POD_IP_VARIABLE,
    RANK_VARIABLE,
    Expanded,
    Launch,
    pod_ip,
)
from tandem.kube.objects import Object
from tandem.render import gangs, metadata, model_steps, placement, proxy, resources, steps, storage
from tandem.render.image import TandemImage
from tandem.render.merge import merge
from tandem.render.overlay import by_name, overlay
from tandem.render.revision import kv_key, revision
from tandem.render.template import fill
from tandem.render.text import literal, literals
from tandem.state import ADMIN_PORT, STARTED_MARKER
from tandem.units import seconds

RUN_DIR: Final = "/run/tandem"
_REPLICA_VARIABLE: Final = "TANDEM_REPLICA"
_GPU_CLAIM: Final = "tandem-gpu"


def labels(service: Service, role: Role) -> dict[str, str]:
    hashes = {names.REVISION_LABEL: revision(service, role), names.KV_KEY_LABEL: kv_key(service)}
    return metadata.labels(service, role) | hashes


def patches(service: Service, role: Role) -> dict[str, Object]:
    """The user's pod templates by path, in the order in which they apply."""
    own = service.pool(role).pod_template
    return {"spec.podTemplate": service.spec.pod_template, f"spec.{role}.podTemplate": own}


def pod(service: Service, role: Role, image: TandemImage) -> Object:
    launch = ENGINES[service.spec.engine.type].launch(service, role)
    template = bare_pod(service, role, launch, image)
    for path, patch in patches(service, role).items():
        template = overlay(template, patch, path)
    _complete(service, launch, template["spec"])
    placement.place_engine(
        service, role, template["metadata"]["labels"][names.REVISION_LABEL], template["spec"]
    )
    return template


def _complete(service: Service, launch: Launch, spec: Object) -> None:
    """Adds what depends on the podTemplates, once they have been applied."""
    sidecar = by_name(spec, "initContainers")[names.SIDECAR]
    proxy.complete(service, spec, sidecar)
    steps.complete(launch, spec)
    model_steps.complete(service, launch, spec)
    # Kueue admits no pod that requests a resource for which its ClusterQueue has no quota.
    if service.spec.scheduling.gang != "kueue":
        resources.request_disk(spec, by_name(spec, "containers")[names.ENGINE])
    if spec.get("hostNetwork"):
        # It would get the node's DNS, and find neither its peers nor its leader.
        spec.setdefault("dnsPolicy", "ClusterFirstWithHostNet")
    # The first release rendered this probe, so a podTemplate may hold only its timings.
    if "startupProbe" in sidecar and not sidecar["startupProbe"].keys() & {"exec", "grpc", "tcpSocket"}:
        probe = sidecar["startupProbe"]
        probe["httpGet"] = {"path": "/state", "port": ADMIN_PORT} | probe.get("httpGet", {})


def outgrown_sidecar_limit(service: Service, role: str, running: Object, image: TandemImage) -> str | None:
    """The memory limit of a running sidecar, if it has become too low and a restart would raise it."""

    def insufficient(template: Object) -> str | None:
        sidecar = by_name(template["spec"], "initContainers").get(names.SIDECAR, {})
        return resources.insufficient_memory_limit(service, sidecar)

    if role not in service.roles or not (limit := insufficient(running)):
        return None
    return None if insufficient(pod(service, role, image)) else limit


def bare_pod(service: Service, role: Role, launch: Launch, image: TandemImage) -> Object:
    """The pod before any podTemplate."""
    spec, pool, engine = service.spec.engine, service.pool(role), ENGINES[service.spec.engine.type]
    volumes, mounts = storage.volumes_and_mounts(service, launch, kv_key(service))
    group_env, product = _group_env(service, role), service.gpu(role).product
    product_label = PRODUCT_LABELS.get(service.vendor(role))
    sidecar = proxy.container(service, image, names.SIDECAR, _sidecar_args(service, role, launch))
    address_env = [_variable(pod_ip(POD_IP_VARIABLE), [])] if launch.host == POD_IP else []
    sidecar["env"] += group_env + address_env
    engine_image = spec.image or image.mirrored(engine.image(service.engine_version, service.vendor(role)))
    own = fill(
        "engine-pod",
        labels=labels(service, role)
        | {"llm-d.ai/role": role}
        | ({names.MEMBER_LABEL: "true"} if group_env else names.LEADER),
        image=engine_image,
        command=literals(spec.command or launch.command),
        args=literals(launch.args),
        env=group_env + address_env + _env(launch, service.env(role)),
        env_from=[source.model_dump(by_alias=True, exclude_defaults=True) for source in spec.env_from],
        resources=_resources(service, role, launch),
        claim_template=service.gpu(role).claim_template,
        gpu_claim=_GPU_CLAIM,
        ports=launch.ports,
        ipc_lock=bool(service.spec.rdma and service.spec.rdma.ipc_lock),
        node_selector={product_label: product} if product and product_label else {},
        on_start=_with_started_marker(launch.on_start) if group_env else list(launch.on_start),
        shared_memory=pool.shared_memory or launch.shared_memory,
        volumes=volumes,
        mounts=mounts,
        files=launch.files,
        files_mount=FILES_MOUNT,
        run_dir=RUN_DIR,
    )
    first = [
        *model_steps.download(service, launch, mounts, image),
        sidecar,
        *model_steps.checks(service, launch, mounts, image),
        *steps.containers(launch, engine_image, image),
    ]
    common = proxy.pod_spec(service, image, seconds(service.spec.health.drain_timeout))
    base = merge({"spec": common | {"initContainers": first}}, own, "engine-pod")
    return merge(base, gangs.pod_patch(service.spec.scheduling), "spec.scheduling")


def _with_started_marker(on_start: Sequence[str]) -> list[str]:
    """A worker has no port, so only a file tells its sidecar of a new run. A hook takes one command."""
    marker = f"{RUN_DIR}/{STARTED_MARKER}"
    return ["sh", "-c", 'touch "$0" && exec "$@"', marker, *on_start] if on_start else ["touch", marker]


def _resources(service: Service, role: Role, launch: Launch) -> Object:
    stated, rdma = service.pool(role).resources, service.spec.rdma
    is_claimed = service.gpu(role).claim_template is not None
    devices = {} if is_claimed else service.gpus(role)
    devices |= {rdma.resource: rdma.count} if rdma and rdma.resource else {}
    # A limit alone is also the request.
    derived = {"memory": launch.memory} if launch.memory and "memory" not in stated.limits else {}
    rendered = stated.model_dump(by_alias=True, exclude_defaults=True)
    for side, values in (("requests", {**derived, **stated.requests}), ("limits", stated.limits | devices)):
        if values:
            rendered[side] = {name: str(value) for name, value in values.items()}
    if is_claimed:
        rendered["claims"] = [{"name": _GPU_CLAIM}, *rendered.get("claims", ())]
    return rendered


def _group_env(service: Service, role: Role) -> list[Object]:
    """What tells a pod its place in a replica on several nodes."""
    if service.pool(role).parallelism.nodes == 1:
        return []
    sources = {_REPLICA_VARIABLE: names.REPLICA_LABEL, RANK_VARIABLE: names.RANK_LABEL}
    return [
        *(
            {"name": name, "valueFrom": {"fieldRef": {"fieldPath": f"metadata.labels['{label}']"}}}
            for name, label in sources.items()
        ),
        {"name": LEADER_VARIABLE, "value": f"$({_REPLICA_VARIABLE})-0.{_group_host(service)}"},
    ]


def _group_host(service: Service) -> str:
    return names.host(f"$({_REPLICA_VARIABLE})", service.namespace)


def _sidecar_args(service: Service, role: Role, launch: Launch) -> list[str]:
    args = [
        *("--engine", service.spec.engine.type, "--role", role),
        *("--upstream", Expanded(f"{launch.host}:{launch.port}"), "--run-dir", RUN_DIR),
        *("--kv-key", kv_key(service), "--revision", revision(service, role)),
        *("--model", ENGINES[service.spec.engine.type].served_name(service)),
    ]
    args += [word for adapter in service.start_adapters for word in ("--adapter", adapter.name)]
    if role == "decode":
        args += proxy.prefill_service(service)
    if service.transfer and (connector := ENGINES[service.spec.engine.type].connector(service)):
        args += ["--lease", f"{connector.lease(service.transfer)}s"]
    if launch.max_sequences:
        args += ["--max-sequences", str(launch.max_sequences)]
    if service.spec.model.task != "generate":
        args += ["--task", service.spec.model.task]
    if (nodes := service.pool(role).parallelism.nodes) > 1:
        args += ["--nodes", str(nodes), "--node-rank", Expanded(f"$({RANK_VARIABLE})")]
        args += ["--replica", Expanded(f"$({_REPLICA_VARIABLE})"), "--group", Expanded(_group_host(service))]
    return [*args, *launch.sidecar_args]


def _env(launch: Launch, stated: list[EnvVar]) -> list[Object]:
    stated_names = [entry.name for entry in stated]
    entries = [_variable(entry, []) for entry in launch.env if entry.name not in stated_names]
    return entries + [_variable(entry, stated_names[:index]) for index, entry in enumerate(stated)]


def _variable(entry: EnvVar, earlier: list[str]) -> Object:
    value = {"value": literal(entry.value, earlier)} if entry.value else {}
    return entry.model_dump(by_alias=True, exclude_defaults=True) | value
