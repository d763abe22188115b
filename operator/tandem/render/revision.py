"""The KV key and each pool's revision: hashes of what the user stated, never of rendered output.

A changed hash restarts engines, so a spec must hash alike in every release. Hence absent, empty and
default-valued fields are left out, and a field that is added later changes nothing until it is used.
"""

import hashlib
import json
from collections.abc import Mapping
from functools import cache
from typing import Any, Final

from pydantic import BaseModel

from tandem.api import names
from tandem.api.names import Role
from tandem.api.service import DEFAULT_VENDOR, GPU_RESOURCES, Service
from tandem.api.topology import Volume
from tandem.engines.catalog import ENGINES
from tandem.units import amount, seconds

_LENGTH: Final = 8
Form = dict[str, Any]


def kv_key(service: Service) -> str:
    """Prefill and decode engines are only paired within one key."""
    return _digest(kv_form(service))


def revision(service: Service, role: Role) -> str:
    return _digest(pool_form(service, role))


def kv_form(service: Service) -> Form:
    """What the KV key is a hash of."""
    spec = service.spec
    model = _stated(spec.model, "aliases")
    if service.loads_adapters_live:
        model.pop("adapters", None)
    if service.served_name == service.default_served_name:
        model.pop("name", None)
    if spec.model.cache:
        model["cache"] = _volume(spec.model.cache)
    kv = _stated(spec.kv, "prefixCaching", "transfer", "offload", "events", "connectors")
    # A connector's class can change the cache's layout. Its settings cannot.
    kv["connectors"] = [each.get("kv_connector") for each in spec.kv.connectors]
    kv |= _normalized(ENGINES[spec.engine.type].kv_identity(service))
    engine = _stated(spec.engine) | {"version": service.engine_version}
    return _present({"model": model, "engine": engine, "kv": _present(kv)})


def pool_form(service: Service, role: Role) -> Form:
    """What a revision is a hash of: the KV key, and all else that shapes the pool's pods."""
    spec, pool = service.spec, service.pool(role)
    own = _stated(pool, "replicas", "autoscale", "rollout", "gpu", "offload")
    own["batching"] = _stated(pool.batching, "maxQueue")
    own["resources"] = _stated(pool.resources) | _present(
        {
            "requests": {name: _quantity(value) for name, value in pool.resources.requests.items()},
            "limits": {name: _quantity(value) for name, value in pool.resources.limits.items()},
        }
    )
    own["sharedMemory"] = None if pool.shared_memory is None else _quantity(pool.shared_memory)
    return _present(
        {
            "kvKey": kv_key(service),
            "role": role,
            "pool": _present(own),
            "gpu": _gpu(service, role),
            "paired": service.transfer is not None or None,
            "transfer": _transfer(service),
            "prefixCaching": spec.kv.prefix_caching,
            "offload": _offload(service, role),
            "connectors": spec.kv.connectors,
            "events": _stated(spec.kv.events) if spec.kv.events.enabled else None,
            "rdma": spec.rdma and {"enabled": True} | _stated(spec.rdma),
            "scheduling": _stated(spec.scheduling),
            "podTemplate": spec.pod_template,
            "imagePullSecrets": [secret.name for secret in spec.image_pull_secrets],
            "apiKeySecret": _stated(spec.expose.api_key_secret),
            "restart": service.annotations.get(names.RESTART_ANNOTATION),
            "restartPool": service.annotations.get(names.restart_annotation(role)),
        }
    )


def _gpu(service: Service, role: Role) -> Form:
    implied = {
        "vendor": DEFAULT_VENDOR,
        "resource": GPU_RESOURCES.get(service.vendor(role)),
        "count": service.pool(role).parallelism.gpus_per_pod,
    }
    return {key: value for key, value in _stated(service.gpu(role)).items() if value != implied.get(key)}


def _offload(service: Service, role: Role) -> Form:
    offload = service.offload(role)
    if offload is None:
        return {}
    sizes = {"cpu": offload.cpu and _quantity(offload.cpu), "disk": offload.disk and _volume(offload.disk)}
    return _present(_stated(offload) | sizes)


def _volume(volume: Volume) -> Form:
    return _present(_stated(volume) | {"size": volume.size and _quantity(volume.size)})


def _transfer(service: Service) -> Form:
    transfer = service.transfer
    form = _stated(transfer, "connector", "minPromptTokens", "lease")
    if transfer and not transfer.has_default_lease:
        form["lease"] = int(seconds(transfer.lease))
    return form


def _quantity(value: int | str) -> str:
    """One spelling for 1Gi and 1024Mi."""
    return f"{amount(value).normalize():f}"


def _stated(model: BaseModel | None, *left_out: str) -> Form:
    """The fields that differ from their defaults. Schemaless values stay whole: `emptyDir: {}` says a lot."""
    form: Form = {}
    if model is None:
        return form
    for name, key, default in _fields(type(model)):
        value = getattr(model, name)
        if key in left_out or value == default:
            continue
        if isinstance(value, BaseModel):
            value = _stated(value)
        elif isinstance(value, list):
            value = [_stated(item) if isinstance(item, BaseModel) else item for item in value]
        form[key] = value
    return _present(form)


@cache  # pydantic inspects a factory's signature each time it is asked for a default
def _fields(model: type[BaseModel]) -> list[tuple[str, str, Any]]:
    return [
        (name, field.alias or name, field.get_default(call_default_factory=True))
        for name, field in model.model_fields.items()
    ]


def _normalized(value: object) -> Any:
    """Plain data from mappings that may hold parts of the spec, less what is absent or a default."""
    if isinstance(value, Mapping):
        return _present({key: _normalized(item) for key, item in value.items()})
    return _stated(value) if isinstance(value, BaseModel) else value


def _present(form: Form) -> Form:
    return {key: value for key, value in form.items() if value not in (None, "", [], {})}


def _digest(form: Form) -> str:
    text = json.dumps(form, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:_LENGTH]
