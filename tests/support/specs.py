"""Specs that run on the sandbox."""

from tests.support.rendering import AWKWARD, manifest

__all__ = ["AWKWARD", "manifest"]
