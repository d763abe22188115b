"""The one input to rendering that is the installation's rather than the service's."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TandemImage:
    """The image of routers and sidecars."""

    reference: str
    pull_policy: str | None = None
    pull_secrets: tuple[str, ...] = ()
