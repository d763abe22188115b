"""The model that a request names."""

from typing import Final

import msgspec

from tandem.engines.bounded_json import read_object
from tandem.engines.fields import start_of
from tandem.proxy import form
from tandem.proxy.relay.errors import HttpError
from tandem.proxy.request import Request, read_json

_LONGEST_NAME: Final = 4096


def model_of(request: Request) -> str:
    if request.is_form:
        value = form.short_fields(request.headers, request.body).get(b"model")
        return request.body[value].decode(errors="replace") if value else ""
    if request.route.opaque or not request.body:
        return ""
    return name_in(read_json(read_object, request.body).get("model"))


def name_in(given: msgspec.Raw | None) -> str:
    if given and len(given) <= _LONGEST_NAME and start_of(given).startswith(b'"'):
        return str(read_json(msgspec.json.decode, given))
    return ""


def unknown_model() -> HttpError:
    return HttpError(404, "model_not_found", "No such model. GET /v1/models lists them.")
