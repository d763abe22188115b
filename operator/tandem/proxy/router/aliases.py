"""`model.aliases`: the router puts the served name in an alias's place, so no engine has to know them."""

from typing import Final

import msgspec

from tandem.engines.bounded_json import read_object
from tandem.engines.fields import raw
from tandem.proxy import form
from tandem.proxy.model_names import model_of
from tandem.proxy.router.request import RouterRequest
from tandem.state import Settings

_encode_into: Final = msgspec.json.Encoder().encode_into


def resolve(request: RouterRequest, settings: Settings) -> None:
    """Before the prompt is hashed, so that all names share one cache."""
    name = model_of(request)
    if settings.model and (name == settings.model or name in settings.aliases):
        request.model = name
        rename(request, settings.model)


def rename(request: RouterRequest, name: str) -> None:
    """Also for a pod that still has the earlier name, while a change of `model.name` rolls out."""
    if name == request.model:
        return
    if request.is_form:
        value = form.short_fields(request.headers, request.body)[b"model"]
        body = request.body[: value.start] + name.encode()
        body += memoryview(request.body)[value.stop :]
    else:
        body = bytearray()
        _encode_into(read_object(request.body) | {"model": raw(name)}, body)
    request.body, request.model = body, name
