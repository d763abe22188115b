"""An InferenceService that is being put together, and the list of what it leaves out."""

import copy
import re
from dataclasses import dataclass, field
from typing import Any, Final

from tandem.api import names
from tandem.api.spec import Spec
from tandem.kube.objects import Object

# A pool's field, and where it stands if all pools agree on it.
_SHARED: Final = {"gpu": "gpu", "args": "engine.args", "env": "engine.env", "podTemplate": "podTemplate"}


class CannotImport(Exception):
    """Says why, and what to do."""


@dataclass
class Draft:
    name: str = ""  # default: after the model
    namespace: str = ""
    spec: Object = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)  # in order, each once

    def get(self, path: str) -> Any:
        value: Any = self.spec
        for key in path.split("."):
            value = (value or {}).get(key)
        return value

    def put(self, path: str, value: object) -> None:
        """The first value for a field is kept."""
        if value in (None, {}, []):
            return
        *parents, last = path.split(".")
        holder = self.spec
        for key in parents:
            holder = holder.setdefault(key, {})
        if holder.setdefault(last, value) != value:
            self.drop(f"a second value for spec.{path}", "a service has one")

    def extend(self, path: str, items: list[Any]) -> None:
        if (present := self.get(path)) is None:
            self.put(path, items)
        else:
            present += items

    def drop(self, what: str, why: str) -> None:
        self.note(f"dropped {what}: {why.removeprefix('remove it: ')}")

    def note(self, text: str) -> None:
        self.notes[text] = None

    def drop_rest(self, rest: Object, path: str) -> None:
        """Readers take each field that they carry over out of their source, so this lists all the others."""
        for key, value in rest.items():
            if value is not None:
                self.drop(f"{path}.{key}", "it has no counterpart that can be derived")

    def mirror_pool(self, role: str) -> None:
        """Where only one side of a pair was given, the other gets the same."""
        other = "decode" if role == "prefill" else "prefill"
        self.spec[other] = copy.deepcopy(self.spec.setdefault(role, {}))
        self.note(f"only {role} was given, so spec.{other} is a copy of it")

    def manifest(self) -> Object:
        pools = [self.spec[role] for role in names.ROLES if role in self.spec]
        for key, path in _SHARED.items():
            if pools and all(pool.get(key) == pools[0].get(key) for pool in pools):
                self.put(path, pools[0].get(key))
                for pool in pools:
                    pool.pop(key, None)
        order = [each.alias or name for name, each in Spec.model_fields.items()]
        spec = {key: self.spec[key] for key in order if self.spec.get(key) or key == "prefill" in self.spec}
        metadata = {"name": self.name or _name_after(self.get("model.uri") or "")}
        metadata |= {"namespace": self.namespace} if self.namespace else {}
        return {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": metadata, "spec": spec}


def _name_after(uri: str) -> str:
    last = uri.rstrip("/").rpartition("/")[2].lower().removesuffix(".gguf")
    return re.sub("^[^a-z]+", "", re.sub("[^a-z0-9]+", "-", last))[: names.MAX_NAME].strip("-") or "model"
