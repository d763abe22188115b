"""The pods that a request may go to, given its side of a canary and its adapter. No I/O."""

from collections.abc import Iterable
from typing import Final

from tandem.proxy.pod import Pod
from tandem.proxy.router.scheduler import Snapshot
from tandem.proxy.router.table import Table
from tandem.state import Canary

# A request's side; also the `side` label of metrics.
EITHER: Final = ""
STABLE: Final = "stable"
CANARY: Final = "canary"


def side_of(pod: Pod, canary: Canary | None) -> str:
    revision = canary.revisions.get(pod.state.role) if canary else None
    return EITHER if revision is None else CANARY if revision == pod.state.revision else STABLE


class Views:
    """Good for as long as the pods and the settings stay as they are."""

    def __init__(self, whole: Snapshot, pods: Iterable[Pod]) -> None:
        self.whole, self._pods = whole, list(pods)
        self._narrowed: dict[tuple[str, str], Snapshot] = {}
        listed = [each.name for pod in self._pods for each in pod.state.adapters or ()]
        # One that has left the spec is still served by the pods that have it.
        self.adapters = frozenset([*whole.settings.adapters, *listed])
        self.sides = {pod.state.boot: side_of(pod, whole.settings.canary) for pod in self._pods}

    def only(self, side: str, adapter: str) -> Snapshot:
        view = self._narrowed.get((side, adapter))
        if view is None:
            whole = self.whole
            table = Table(self._pods, self._left_out(side, adapter), adapter)
            view = self._narrowed[side, adapter] = Snapshot(
                table, whole.decode, whole.prefill, whole.settings
            )
        return view

    def best(self, side: str, adapter: str) -> Snapshot:
        """The other side is better than no answer."""
        if side == EITHER and not adapter:
            return self.whole
        view = self.only(side, adapter)
        return view if view.table.decode.pods else self.only(EITHER, adapter)

    def _left_out(self, side: str, adapter: str) -> list[Pod]:
        lacking = [pod for pod in self._pods if adapter and pod.version_of(adapter) is None]
        if not any(pod.usable and pod.state.role == "decode" and pod not in lacking for pod in self._pods):
            # A pod that lists no adapters may have it by now.
            lacking = [pod for pod in lacking if pod.state.adapters is not None]
        others = [pod for pod in self._pods if side and self.sides[pod.state.boot] not in (side, EITHER)]
        return lacking + others
