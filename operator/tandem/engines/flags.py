"""Command lines: which flag a word names, who owns it, and how the service's and a pool's flags combine."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Final

from tandem.api.faults import MAX_FAULTS_PER_LIST, Fault
from tandem.api.names import Role
from tandem.api.service import Service
from tandem.engines.history import History

ADDRESS: Final = "remove it: the sidecar owns the pod's ports, and spec.expose.port sets the Service's"
API_KEY: Final = "use spec.expose.apiKeySecret"
SERVED_NAME: Final = "use spec.model.name, and spec.model.aliases for more names"
PLAIN_HTTP: Final = "remove it: the sidecar reaches the engine by plain HTTP on loopback"
METRICS: Final = "remove it: the sidecar reads health and load from the engine's metrics"

_FLAG: Final = re.compile(r"--?[A-Za-z][^\s=]*")


@dataclass(frozen=True)
class Flags:
    history: History
    owned: Mapping[str, str]  # flag to what to do instead
    owned_variables: Mapping[str, str]
    aliases: Mapping[str, str] = field(default_factory=dict)
    layout: frozenset[str] = frozenset()  # flags that both pools must agree on
    per_pool: frozenset[str] = frozenset()  # owned flags that a pool's args may state, over the field
    argparse: bool = False  # takes any unambiguous beginning of a flag, and -n2 for -n 2

    def name(self, word: str) -> str | None:
        """The flag that a word names, in its usual spelling and with any `.key`. None for a value."""
        match = _FLAG.match(word)
        if match is None:
            return None
        flag, dot, key = match[0].partition(".")
        flag = flag.replace("_", "-")
        if self.argparse and flag not in self.aliases and (opposite := _opposite(flag)) in self.owned:
            flag = opposite
        if flag not in self.aliases:
            flag = re.sub("^--no-", "--", flag)
        if self.argparse and re.fullmatch(r"-[a-z]\d+", flag):
            flag = flag[:2]
        return self.aliases.get(flag, flag) + dot + key

    def among(self, word: str, flags: Mapping[str, str] | frozenset[str]) -> str | None:
        """Which of `flags` the engine would take a word for."""
        name = (self.name(word) or "").partition(".")[0]
        if name in flags:
            return name
        if not (name and self.argparse) or name in self.owned or self.history.knows(name):
            return None
        spellings = {flag: flag for flag in sorted(flags)} | dict(self.aliases)
        return next(
            (flag for text, flag in spellings.items() if flag in flags and text.startswith(name)), None
        )

    def combine(self, *layers: Sequence[str]) -> list[str]:
        """The lists in order, less each flag (and its values) that a later list states again."""
        words: list[str] = []
        for layer in layers:
            restated = {self.name(word) for word in layer} - {None}
            kept, keep = [], True
            for word in words:
                if name := self.name(word):
                    keep = name not in restated
                if keep:
                    kept.append(word)
            words = [*kept, *layer]
        return words

    def without(self, words: Sequence[str], flag: str) -> list[str]:
        return self.combine(words, [flag])[:-1]

    def with_users(self, defaults: Sequence[str], service: Service, role: Role) -> list[str]:
        return self.combine(defaults, service.spec.engine.args, service.pool(role).args)

    def value(self, words: Sequence[str], flag: str) -> str | None:
        """What follows the last mention of a flag: "" for a switch, None if it is absent or turned off."""
        found = None
        for word, following in zip(words, (*words[1:], ""), strict=False):
            if self.name(word) == flag:
                _, equals, attached = word.partition("=")
                if is_negated(word, flag):
                    found = None
                else:
                    found = attached if equals else "" if self.name(following) else following
        return found

    def in_args(self, service: Service, role: Role, flag: str) -> str | None:
        """The `value` that the user's args give a flag in one pool."""
        return self.value(self.with_users((), service, role), flag)

    def in_pool(self, service: Service, role: Role, flag: str) -> bool | None:
        """Whether a pool's own args turn a switch on or off. None if they do not state it."""
        words = service.pool(role).args
        return self.value(words, flag) is not None if flag in map(self.name, words) else None

    def path(self, service: Service, role: Role, flag: str) -> str:
        """Where the mention of a flag that counts for a pool was stated."""
        lists = {"spec.engine.args": service.spec.engine.args, f"spec.{role}.args": service.pool(role).args}
        paths = [
            f"{base}[{index}]"
            for base, words in lists.items()
            for index, word in enumerate(words)
            if self.name(word) == flag
        ]
        return paths[-1] if paths else f"spec.{role}.args"

    def exist_in_the_version(self, service: Service) -> Iterator[Fault]:
        version = service.engine_version
        found = [self.history.version_fault(version)]
        for base, words in service.arg_lists():
            faults = (self._absence(f"{base}[{index}]", word, version) for index, word in enumerate(words))
            found += islice(filter(None, faults), MAX_FAULTS_PER_LIST)
        found += (
            self.history.variable_fault(path, each.name, version) for path, each in service.env_entries()
        )
        yield from filter(None, found)

    def _absence(self, path: str, word: str, version: str) -> Fault | None:
        match = _FLAG.match(word)
        is_refused = self.among(word, self.owned) and self.name(word) not in self.per_pool
        if match is None or is_refused or (self.argparse and word.startswith("-O")):
            return None
        flag = match[0].partition(".")[0].replace("_", "-")
        if self.argparse:
            flag = re.sub("^--no-", "--", flag)
        return self.history.flag_fault(path, flag[:100], version, abbreviates=self.argparse)

    def faults(self, service: Service) -> Iterator[Fault]:
        for base, words in service.arg_lists():
            for index, word in enumerate(words):
                path = f"{base}[{index}]"
                flag = self.among(word, self.owned)
                if flag and (base == "spec.engine.args" or self.name(word) not in self.per_pool):
                    yield Fault(path, f"{flag} may not be set in args", self.owned[flag])
                elif word == "--" or (index == 0 and not self.name(word)):
                    yield Fault(path, f"{word!r} is not a flag", "begin with a flag, such as --seed")
                elif re.match(r"--[-\w.]+\s", word):
                    reason = "holds a flag and its value, and no shell will split them"
                    yield Fault(path, reason, "write them as two items")
        for path, entry in service.env_entries():
            if entry.name in self.owned_variables:
                yield Fault(path, f"{entry.name} may not be set in env", self.owned_variables[entry.name])


def arg_entries(service: Service) -> Iterator[tuple[str, str]]:
    """Each word of the service's and the pools' args, with its path."""
    for base, words in service.arg_lists():
        for index, word in enumerate(words):
            yield f"{base}[{index}]", word


def is_negated(word: str, flag: str) -> bool:
    """Whether a word that names the flag turns it off."""
    spelled = word.partition("=")[0].replace("_", "-")
    plain = re.sub("^--no-", "--", spelled)
    return (plain != spelled) != (flag != plain == _opposite(flag))


def _opposite(flag: str) -> str:
    """Some parsers pair each --enable-x with a --disable-x."""
    if flag.startswith("--disable-"):
        return flag.replace("--disable-", "--enable-", 1)
    return flag.replace("--enable-", "--disable-", 1) if flag.startswith("--enable-") else flag


def stated(values: Mapping[str, object]) -> list[str]:
    """Flags for the values that are not None. True gives `--flag`, and False `--no-flag`."""
    words: list[str] = []
    for flag, value in values.items():
        if isinstance(value, bool):
            words.append(flag if value else f"--no-{flag[2:]}")
        elif value is not None:
            words += [flag, value if isinstance(value, str) else str(value)]  # an Expanded stays one
    return words
