"""Carries an engine's command line into one pool: a flag becomes a field, stays a flag, or is dropped."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Final

from tandem.engines.catalog import ENGINES
from tandem.engines.flags import Flags
from tandem.importing import shell, values
from tandem.importing.draft import CannotImport, Draft
from tandem.importing.engines.catalog import DEFAULT, READERS, TITLES
from tandem.importing.shell import UNSET, Command
from tandem.importing.values import Flag, Rule
from tandem.kube.objects import Object

_UNREADABLE: Final = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
_TOKENS: Final = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")
_HOST_VARIABLES: Final = (
    *("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "PATH"),
    *(name for each in READERS.values() for name in each.host_variables),
)


def from_text(text: str) -> Draft:
    """One service: a single engine, or a prefill and a decode engine."""
    found, others = shell.commands(text)
    if not found:
        raise CannotImport(f"found no manifest, and no command line of {TITLES}; give one")
    draft, pools = Draft(), dict[str, Command]()
    for command in found:
        if pools.setdefault(role_of(command) or "decode", command) is not command:
            draft.drop("a further engine's command line", "import each service from a file of its own")
    for role, command in sorted(pools.items()):
        carry(draft, role, command)
        flag = READERS[command.engine].gpu_flag
        if flag and ENGINES[command.engine].flags.value(command.words, flag) in (None, "0"):
            draft.put(f"{role}.gpu.vendor", "none")
    if len(pools) == 1 and (side := role_of(*pools.values())):
        draft.mirror_pool(side)
    for program in others:
        draft.drop(f"the command {program[:40]}", "it starts no engine")
    return draft


def role_of(command: Command) -> str | None:
    for flag in grouped(ENGINES[command.engine].flags, command.words):
        with contextlib.suppress(*_UNREADABLE):
            if role := READERS[command.engine].role_of(flag):
                return role
    return None


def carry(draft: Draft, role: str, command: Command, more: Mapping[str, Rule] | None = None) -> None:
    """`more` has the rules for a wrapper's own flags."""
    flags, rules = ENGINES[command.engine].flags, {**READERS[command.engine].rules, **(more or {})}
    draft.spec.setdefault(role, {})
    draft.put("engine.type", command.engine if command.engine != DEFAULT else None)
    carry_image(draft, command.image, command.engine)
    carry_env(draft, role, [{"name": name, "value": value} for name, value in command.env.items()])
    if command.ignored:
        why = "a pod's GPUs, ports and memory have fields, and the rest goes in spec.podTemplate"
        draft.drop(f"the container's options {', '.join(command.ignored)}", why)
    stated: dict[str, Flag] = {}
    for flag in _with_keys_joined(grouped(flags, command.words), rules):
        if flag.name not in rules and flag.name in flags.owned:
            draft.drop(flag.name, flags.owned[flag.name])
        elif any(map(UNSET.search, flag.values)):
            draft.drop(flag.name, "its value is a variable that is not set here")
        elif flag.name in rules:
            stated[flag.name] = flag  # the last mention counts
        else:
            draft.extend(f"{role}.args", flag.words)
    for name in (name for name in rules if name in stated):
        try:
            rules[name](draft, role, stated[name])
        except _UNREADABLE:
            draft.drop(name, f"its value could not be read; {flags.owned.get(name, 'check it')}")


def carry_image(draft: Draft, image: str, engine: str) -> None:
    if shell.engine_of(image) == engine and not UNSET.search(image):
        draft.put("engine.image", image)
    elif image:
        why = "its tag may not be the engine's version; to keep it, state spec.engine.image and version"
        draft.drop(f"the image {image[:200]}", why)


def carry_env(draft: Draft, role: str, env: Iterable[Object]) -> None:
    for entry in env:
        name, secret = entry["name"], (entry.get("valueFrom") or {}).get("secretKeyRef")
        if name in _TOKENS and secret:
            draft.put("model.tokenSecret", {"name": secret["name"], "key": secret["key"]})
        elif name in _TOKENS:
            draft.drop(name, "put it in a Secret, and name that in spec.model.tokenSecret")
        elif name in _HOST_VARIABLES:
            draft.drop(name, "each pod has its own")
        elif UNSET.search(str(entry.get("value", ""))):
            draft.drop(name, "its value is a variable that is not set here")
        else:
            draft.extend(f"{role}.env", [entry])


def grouped(flags: Flags, words: Sequence[str]) -> list[Flag]:
    """Each flag with its values. Words before the first flag are the model, as `vllm serve` takes it."""
    found: list[Flag] = []
    for word in words:
        if name := flags.name(word):
            key = "".join(name.partition(".")[1:])
            found.append(Flag(f"{owned}{key}" if (owned := flags.among(word, flags.owned)) else name, [word]))
        elif found:
            found[-1].words.append(word)
        else:
            found.append(Flag(flags.name("--model") or "", ["--model", word]))
    return found


def _with_keys_joined(found: Sequence[Flag], rules: Mapping[str, Rule]) -> Iterator[Flag]:
    """vLLM takes `--flag.key value` for `--flag '{"key": value}'`."""
    objects: dict[str, Object] = {}
    for flag in found:
        name, _, key = flag.name.partition(".")
        if key and name in rules and len(flag.values) == 1:
            objects.setdefault(name, {})[key] = values.text(flag)
            with contextlib.suppress(ValueError):
                objects[name][key] = json.loads(values.text(flag))
        else:
            yield flag
    yield from (Flag(name, [name, json.dumps(keys)]) for name, keys in objects.items())
