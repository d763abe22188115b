"""The health script, in Lua 5.1 and with no more of its library than Argo CD opens."""

import yaml
from lupa.lua51 import LuaRuntime

from sandbox.process import CHECKOUT
from tandem.api import names

PATCH = CHECKOUT / "deploy/argocd-health.yaml"
KEY = f"resource.customizations.health.{names.GROUP}_{names.KIND}"


def health(service):
    """The status and the message that Argo CD would show."""
    lua = LuaRuntime()
    lua.execute('string, math, io, os, debug, coroutine = nil; getmetatable("").__index = nil')
    lua.globals().obj = lua.table_from(service, recursive=True)
    verdict = lua.execute(yaml.safe_load(PATCH.read_text())["data"][KEY])
    return verdict["status"], verdict["message"]
