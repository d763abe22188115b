"""Whose a stored response is. Its id ends in a tag of its tenant, so nobody has to keep a table.

The tag is no secret: an id with another tag is the name of no response. The tenant `default` has none.
"""

import os
import re
from typing import Final

from tandem.proxy.digests import blake2s
from tandem.proxy.relay.errors import HttpError
from tandem.state import DEFAULT_TENANT

_TAG: Final = re.compile(r"_t[0-9a-f]{16}\Z")


def new_id(tenant: str) -> str:
    return f"resp_{os.urandom(16).hex()}{_tag_for(tenant)}"


def is_tagged(response_id: str) -> bool:
    return bool(_TAG.search(response_id[-32:]))


def check(response_id: str, tenant: str) -> None:
    """Another tenant's response is as one that does not exist."""
    found = _TAG.search(response_id[-32:])
    if (found[0] if found else "") != _tag_for(tenant):
        raise HttpError(404, "response_not_found", "No such response.")


def _tag_for(tenant: str) -> str:
    return "" if tenant == DEFAULT_TENANT else f"_t{blake2s(tenant.encode(), digest_size=8).hexdigest()}"
