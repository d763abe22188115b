"""Rules for the engine's `command`, `args`, `env` and `envFrom`."""

from collections.abc import Iterator
from typing import Final

from tandem.api.faults import Fault
from tandem.api.service import Service

_GROUP_VARIABLES: Final = ("TANDEM_REPLICA", "TANDEM_NODE_RANK", "TANDEM_LEADER")


def variables_have_one_source(service: Service) -> Iterator[Fault]:
    seen = set()
    for path, entry in service.env_entries():
        if (key := (path.partition("[")[0], entry.name)) in seen:
            yield Fault(f"{path}.name", f"{entry.name} is set twice", "keep one")
        seen.add(key)
        if entry.value and entry.value_from:
            yield Fault(path, "has both value and valueFrom", "keep one")
        if entry.value_from and len(entry.value_from.model_dump(exclude_none=True)) != 1:
            yield Fault(f"{path}.valueFrom", "must name exactly one source", "give one, such as secretKeyRef")
    for index, source in enumerate(service.spec.engine.env_from):
        if bool(source.config_map_ref) == bool(source.secret_ref):
            path = f"spec.engine.envFrom[{index}]"
            yield Fault(path, "must name exactly one source", "give configMapRef or secretRef")


def text_can_reach_a_process(service: Service) -> Iterator[Fault]:
    lists = [("spec.engine.command", service.spec.engine.command), *service.arg_lists()]
    texts = {f"{path}[{index}]": word for path, words in lists for index, word in enumerate(words)}
    texts |= {f"{path}.value": entry.value for path, entry in service.env_entries()}
    for path, text in texts.items():
        if "\0" in text:
            yield Fault(path, "holds a NUL character, which no process can be given", "remove it")


def group_variables_are_reserved(service: Service) -> Iterator[Fault]:
    for path, entry in service.env_entries():
        if entry.name in _GROUP_VARIABLES:
            yield Fault(path, f"{entry.name} tells a pod its place in a replica", "use another name")


RULES: Final = (variables_have_one_source, text_can_reach_a_process, group_variables_are_reserved)
