"""The children of an InferenceEndpoint."""

from collections.abc import Iterable, Sequence

import msgspec

from tandem import state
from tandem.api.endpoint import Endpoint
from tandem.kube.objects import Object
from tandem.render import shared
from tandem.render.budgets import budgets
from tandem.render.image import TandemImage
from tandem.render.route import http_route

_SHARED_SETTINGS = ("version", "requestTimeout", "maxRequestSize", "corsOrigins")


def endpoint_children(
    endpoint: Endpoint,
    image: TandemImage,
    services: Sequence[state.Upstream] = (),
    routes: Iterable[str] = (),
) -> list[Object]:
    """`routes` are the services' extra routes."""
    front, own = endpoint.front, msgspec.to_builtins(shared.settings(endpoint.front))
    extra_routes = sorted({*front.spec.expose.extra_routes, *routes})
    fields = {key: own[key] for key in _SHARED_SETTINGS} | {"extraRoutes": extra_routes, "services": services}
    return [
        shared.settings_config_map(front, fields),
        shared.front_service(front),
        *budgets(front, ()),
        shared.router_deployment(front, image, ()),
        *([http_route(front, front.spec.expose.gateway)] if front.spec.expose.gateway else []),
    ]
