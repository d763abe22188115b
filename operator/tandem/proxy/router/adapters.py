"""Requests for a LoRA adapter. views.py keeps them to the pods that have it.

An engine knows a live adapter by its name and a version. The router adds the version that the chosen pod has,
so prefill and decode agree on it, and takes it out of the answer again.
"""

from tandem.proxy.pod import Pod
from tandem.proxy.relay.client import Rewriter
from tandem.proxy.router import aliases
from tandem.proxy.router.backend import Backend
from tandem.proxy.router.request import RouterRequest
from tandem.state import AdapterPhase, versioned


def named_by(model: str, known: frozenset[str]) -> str:
    """Empty if it names none. Some engines take `MODEL:ADAPTER`."""
    name = model if model in known else model.partition(":")[2]
    return name if name in known else ""


def is_absent(request: RouterRequest, backend: Backend) -> bool:
    """Whether engines serve, and none has the request's adapter or is about to."""
    if not (request.adapter and backend.table.decode.pods):
        return False
    for member in backend.decode_members():
        listed = member.state.adapters
        if listed is None or any(
            each.name == request.adapter and each.phase != AdapterPhase.FAILED for each in listed
        ):
            return False
    return True


def was_sent_blindly(request: RouterRequest) -> bool:
    """Whether a 404 means that the pod lacks the adapter, which its sidecar could not tell beforehand."""
    return bool(request.adapter) and not request.response_id and request.attempts[-1].state.adapters is None


def ask_for_version(request: RouterRequest, pod: Pod) -> None:
    """A stream that has begun keeps its version."""
    version = pod.version_of(request.adapter) or ""
    if version != request.adapter_version and request.journal is None:
        aliases.rename(request, versioned(request.adapter, version))
        request.adapter_version = version


def without_version(request: RouterRequest, answer: bytes) -> bytes:
    return answer.replace(_suffix(request), b"")


def hiding_version(request: RouterRequest, rewriter: Rewriter) -> Rewriter:
    return _VersionFilter(_suffix(request), rewriter) if request.adapter_version else rewriter


def _suffix(request: RouterRequest) -> bytes:
    return versioned("", request.adapter_version).encode()


class _VersionFilter(Rewriter):
    def __init__(self, suffix: bytes, first: Rewriter) -> None:
        self._suffix, self._first, self._held = suffix, first, b""

    def rewrite(self, piece: bytes, *, is_last: bool) -> bytes:
        text = (self._held + self._first.rewrite(piece, is_last=is_last)).replace(self._suffix, b"")
        at = text.rfind(self._suffix[:1], max(len(text) - len(self._suffix), 0))
        end = at if at >= 0 and not is_last and self._suffix.startswith(text[at:]) else len(text)
        self._held = text[end:]
        return text[:end]

    def survives_break(self) -> bool:
        return self._first.survives_break()
