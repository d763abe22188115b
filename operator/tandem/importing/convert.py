"""From a source to a valid InferenceService: what validation refuses is taken out, and listed."""

import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Final

from tandem.api.faults import Fault
from tandem.engines.catalog import ENGINES
from tandem.importing import command_line, kserve, pod
from tandem.importing.draft import CannotImport, Draft
from tandem.importing.engines.catalog import DEFAULT
from tandem.kube.objects import Object
from tandem.validate.check import check

_READERS: Final[Mapping[tuple[str, str], Callable[[Object], Draft]]] = {
    ("serving.kserve.io", "LLMInferenceService"): kserve.from_llm_service,
    ("serving.kserve.io", "InferenceService"): kserve.from_service,
    ("apps", "Deployment"): pod.from_deployment,
}
_MAX_REMOVALS: Final = 100
# Without one of these, it would be another service.
_ESSENTIAL: Final = re.compile(r"(?!spec\.)|spec\.model\.uri|spec\.\w+$|spec\.\w+\.parallelism")


@dataclass(frozen=True)
class Imported:
    manifest: Object
    notes: list[str]


def from_object(source: Object) -> Imported | None:
    """None for a kind that runs no engine."""
    read = _READERS.get((str(source.get("apiVersion")).partition("/")[0], str(source.get("kind"))))
    try:
        draft = read(copy.deepcopy(source)) if read else None
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        what = f"it lacks {error}" if isinstance(error, KeyError) else "a field has the wrong type"
        raise CannotImport(f"{what}; check it with kubectl apply --dry-run=server") from None
    return _made_valid(draft) if draft else None


def from_text(text: str) -> Imported:
    return _made_valid(command_line.from_text(text))


def _made_valid(draft: Draft) -> Imported:
    if not (uri := draft.get("model.uri")):
        raise CannotImport("it names no model, or only by a variable that is not set; write the model out")
    if str(uri).startswith("file://"):
        draft.note(f"{uri} must be in the image, or mounted by spec.podTemplate; or use pvc://claim/path")
    manifest = draft.manifest()
    for _ in range(_MAX_REMOVALS):
        if not (errors := check(manifest).errors):
            return Imported(manifest | {"spec": _without_emptied(manifest["spec"])}, list(draft.notes))
        # A wrong version makes flags look wrong too.
        for fault in sorted(errors, key=lambda each: each.path != "spec.engine.version"):
            if what := _remove(manifest, fault):
                draft.drop(what, f"{fault.reason}; {fault.fix}")
                break
        else:
            break
    raise CannotImport(f"the result would not be valid: {errors[0]}")


def _remove(manifest: Object, fault: Fault) -> str | None:
    """Takes out the field or the list's item that a fault is about, and names it."""
    engine = manifest["spec"].get("engine", {})
    if fault.path == "spec.engine.version" and "image" in engine:
        return f"the image {engine.pop('image')}"
    if _ESSENTIAL.match(fault.path):
        return None
    holder: Any = manifest
    rest = fault.path
    while isinstance(holder, dict):
        # A key may hold dots, so the longest one wins.
        keys = [key for key in holder if f"{rest}.".startswith((f"{key}.", f"{key}["))]
        if not (key := max(keys, key=len, default=None)):
            return None
        if not (rest := rest[len(key) :].removeprefix(".")):
            del holder[key]
            return fault.path
        holder = holder[key]
    if not (isinstance(holder, list) and (step := re.match(r"\[(?:(\d+)|name=(.*?))\]", rest))):
        return None
    at = int(step[1]) if step[1] else next(n for n, item in enumerate(holder) if item.get("name") == step[2])
    if not fault.path.endswith(f".args{step[0]}"):
        item, of_list = holder.pop(at), fault.path.removesuffix(rest)
        return f"{item['name']} of {of_list}" if isinstance(item, dict) and "name" in item else fault.path
    name = ENGINES[engine.get("type", DEFAULT)].flags.name
    start = max((n for n in range(at + 1) if name(holder[n])), default=0)
    end = next((n for n in range(at + 1, len(holder)) if name(holder[n])), len(holder))
    flag, holder[start:end] = holder[start], []
    return str(flag).partition("=")[0]


def _without_emptied(spec: Object) -> Object:
    parts = {
        key: {name: each for name, each in part.items() if each != []} if isinstance(part, dict) else part
        for key, part in spec.items()
    }
    return {key: part for key, part in parts.items() if part or key == "prefill"}
