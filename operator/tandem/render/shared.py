"""The children that belong to no revision, and always follow the latest spec."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from tandem import state
from tandem.api import names
from tandem.api.names import Role
from tandem.api.service import Service
from tandem.api.spec import Pool
from tandem.engines.catalog import ENGINES, needs_prefill
from tandem.kube.objects import Object
from tandem.render import metadata, placement, proxy
from tandem.render.api_keys import KeySecret, with_other_keys
from tandem.render.image import TandemImage
from tandem.render.merge import merge
from tandem.render.overlay import by_name, overlay
from tandem.render.route import http_route
from tandem.render.template import fill
from tandem.units import amount, seconds

ROUTER_PATCH = "spec.router.podTemplate"
_LATER_DEFAULTS = {"resume": True, "alwaysHandOff": False, "externalCache": False, "routers": 2}


def shared(
    service: Service,
    image: TandemImage,
    roles: Iterable[Role] | None = None,
    key_files: Mapping[str, str] | None = None,
    other_secrets: Iterable[KeySecret] = (),
    leaving: Sequence[str] = (),
    canary: state.Canary | None = None,
) -> list[Object]:
    """`roles` are the pools that get a Service: by default the spec's, but a removed pool may still drain.

    `key_files` and `other_secrets` are given while revisions differ in their API keys, `leaving` while the
    nodes of those decode pods are going, and `canary` while one runs.
    """
    name, expose = service.name, service.spec.expose
    fields = msgspec.to_builtins(settings(service)) | {"keyFiles": key_files, "leaving": leaving}
    fields["canary"] = msgspec.to_builtins(canary)
    fields = {key: value for key, value in fields.items() if value not in (None, "", (), [], {})}
    for key, default in _LATER_DEFAULTS.items():  # left out, so that an upgrade has no settings to write
        if fields[key] == default:
            del fields[key]
    member = {names.SERVICE_LABEL: name} | names.LEADER
    children = [
        settings_config_map(service, fields),
        front_service(service),
        fill("members", metadata=metadata.child(service, names.members(name)), selector=member),
    ]
    wanted = set(service.roles if roles is None else roles)
    public = ENGINES[service.spec.engine.type].launch(service, "decode").public_ports
    for role in (role for role in names.ROLES if role in wanted):
        own = metadata.child(service, names.pool_service(name, role), metadata.labels(service, role))
        selector = member | metadata.selector(service, role)
        ports = {"port": state.INFERENCE_PORT, "others": public if role == "decode" else {}}
        children.append(fill("service", metadata=own, selector=selector, type="ClusterIP", **ports))
    if expose.network_policy:
        own = metadata.child(service, names.network_policy(name))
        children.append(fill("network-policy", metadata=own, service=name, others=public))
    if expose.gateway:
        children.append(http_route(service, expose.gateway))
    return [*children, router_deployment(service, image, other_secrets)]


def settings_config_map(service: Service, fields: Object) -> Object:
    return fill(
        "settings",
        metadata=metadata.child(service, names.settings(service.name)),
        data={proxy.SETTINGS_FILE: msgspec.json.encode(fields).decode()},
    )


def front_service(service: Service) -> Object:
    """The Service that clients call."""
    expose = service.spec.expose
    return fill(
        "service",
        metadata=metadata.child(service, service.name, metadata.labels(service) | expose.labels)
        | ({"annotations": expose.annotations} if expose.annotations else {}),
        selector=metadata.selector(service, names.ROUTER),
        type=expose.service_type,
        port=expose.port,
        others={},
    )


def settings(service: Service) -> state.Settings:
    spec = service.spec
    return state.Settings(
        startup_timeout=seconds(spec.health.startup_timeout),
        stall_timeout=seconds(spec.health.stall_timeout),
        restart_after=seconds(spec.health.restart_after),
        drain_timeout=seconds(spec.health.drain_timeout),
        request_timeout=seconds(spec.router.request_timeout),
        max_request_size=int(amount(spec.router.max_request_size)),
        policy=spec.router.policy,
        min_prompt_tokens=service.transfer.min_prompt_tokens if service.transfer else 0,
        wake_timeout=seconds(spec.router.wake_timeout) if scale_to_zero_roles(service) else 0.0,
        max_held=spec.router.max_held,
        prefill=state.PoolSettings(max_queue=(spec.prefill or Pool()).batching.max_queue),
        decode=state.PoolSettings(max_queue=spec.decode.batching.max_queue),
        model=ENGINES[spec.engine.type].served_name(service),
        aliases=tuple(spec.model.aliases),
        adapters=tuple(adapter.name for adapter in spec.model.adapters),
        live_adapters=service.live_adapters,
        cors_origins=tuple(spec.expose.cors.origins) if spec.expose.cors else (),
        extra_routes=tuple(spec.expose.extra_routes),
        resume=spec.router.resume,
        always_hand_off=_always_hands_off(service),
        external_cache=bool(spec.kv.connectors),
        targets=service.targets,
        tenants=tuple(
            state.Tenant(
                each.name, each.priority, each.weight, each.tokens_per_minute or 0, each.max_requests or 0
            )
            for each in spec.tenants
        ),
        routers=spec.router.replicas if spec.tenants else state.Settings().routers,
        tracing=state.Tracing(spec.tracing.endpoint, spec.tracing.sample_ratio) if spec.tracing else None,
    )


def _always_hands_off(service: Service) -> bool:
    transfer = service.spec.kv.transfer
    return bool(
        transfer and "min_prompt_tokens" in transfer.model_fields_set and not transfer.min_prompt_tokens
    )


def stored_settings(children: Iterable[Object]) -> state.Settings:
    """The defaults, if someone has removed or mangled them."""
    for child in children:
        if child["kind"] == "ConfigMap" and (text := (child.get("data") or {}).get(proxy.SETTINGS_FILE)):
            with contextlib.suppress(msgspec.MsgspecError):
                return msgspec.json.decode(text, type=state.Settings)
    return state.Settings()


def scale_to_zero_roles(service: Service) -> list[Role]:
    """The pools that may scale to zero, and that a request must then wait for."""
    needed = (role for role in service.roles if role == "decode" or needs_prefill(service))
    return [role for role in needed if service.pool(role).may_scale_to_zero]


def bare_router_pod(service: Service, image: TandemImage) -> Object:
    """The router's pod before its podTemplate."""
    router = proxy.container(service, image, names.ROUTER, proxy.prefill_service(service))
    own = fill("router-pod", labels=metadata.labels(service, names.ROUTER))
    pod = proxy.pod_spec(service, image, seconds(service.spec.router.request_timeout))
    return merge({"spec": pod | {"containers": [router]}}, own, "router-pod")


def router_pod(service: Service, image: TandemImage) -> Object:
    pod = overlay(bare_router_pod(service, image), service.spec.router.pod_template, ROUTER_PATCH)
    proxy.complete(service, pod["spec"], by_name(pod["spec"], "containers")[names.ROUTER])
    placement.place_router(service, pod["spec"])
    return pod


def router_deployment(service: Service, image: TandemImage, other_secrets: Iterable[KeySecret]) -> Object:
    deployment = fill(
        "router-deployment",
        metadata=metadata.child(service, names.router(service.name), metadata.labels(service, names.ROUTER)),
        selector=metadata.selector(service, names.ROUTER),
        replicas=service.spec.router.replicas,
    )
    deployment["spec"]["template"] = with_other_keys(router_pod(service, image), other_secrets)
    return deployment
