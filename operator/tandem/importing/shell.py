"""Finds the engines' command lines in text that was meant for a shell. Nothing is run."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Final

from tandem.importing.draft import CannotImport
from tandem.importing.engines.catalog import READERS

MAX_CHARACTERS: Final = 64 << 10
_NO_VALUE: Final = "\0"  # stands for a variable that is not set, or a command's output
UNSET: Final = re.compile(rf"{_NO_VALUE}|^<[-\w]+>$")  # also a blank for the reader to fill in
_IMAGE: Final = re.compile(r"[a-z0-9][-\w.:]*(/[-\w.]+)+([:@][-\w.:@]+)?")
_ASSIGNMENT: Final = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_VARIABLE: Final = re.compile(r"\$(?:(\w+)|\{(\w+)(?::-([^{}]*))?\}|\([^()]*\)+)|`[^`]*`")
_PIECE: Final = re.compile(
    r"""(?P<space>[^\S\n]+|\#[^\n]*|[12]?>[>&]?[^\S\n]*(?:'[^']*'|"[^"]*"|[^\s;&|])*)
      | (?P<end>[\n;&|])
      | (?P<word>(?:'[^']*'|"(?:[^"\\]|\\.)*"|\\.|\$\([^()]*\)|`[^`]*`|<[-\w]+>|[^\s;&|>'"\\])+)""",
    re.VERBOSE | re.DOTALL,
)
_SINGLE_QUOTED: Final = re.compile(r"""("(?:[^"\\]|\\.)*"|[^'"]+)|'[^']*'""", re.DOTALL)


@dataclass(frozen=True)
class Command:
    engine: str
    words: Sequence[str]  # after the program
    env: Mapping[str, str] = field(default_factory=dict)
    image: str = ""
    ignored: Sequence[str] = ()  # options of `docker run`


class _Variables:
    """They may hold each other and be used many times, so what they give in all is limited."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self.values, self._left = dict(values), 4 * MAX_CHARACTERS

    def read(self, name: str, default: str | None = None) -> str:
        value = self.values.get(name, _NO_VALUE if default is None else default)
        self._left -= len(value)
        if self._left < 0:
            raise CannotImport("its variables' values are too long; write the command line out")
        return value

    def substituted(self, text: str) -> str:
        return _VARIABLE.sub(lambda found: self.read(found[1] or found[2], found[3]), text)


def commands(text: str, variables: Mapping[str, str] | None = None) -> tuple[list[Command], list[str]]:
    """Those that start an engine, and the programs of all the others."""
    known, exported = _Variables(variables or {}), dict[str, str]()
    found, others = [], []
    for line in _lines(text):
        words = [word for raw in line for word in _expanded(raw, known)]
        words = words[words[:1] == ["$"] :]  # a prompt
        is_export = words[:1] == ["export"]
        stated = _assignments(words[is_export:])
        if len(stated) == len(words) - is_export:
            known.values |= stated
            exported |= stated if is_export else {}
        elif command := command_in(words, env=exported):
            found.append(command)
        else:
            others.append(words[len(stated)])
    return found, others


def command_in(words: Sequence[str], image: str = "", env: Mapping[str, str] | None = None) -> Command | None:
    """`image` is given if the words are arguments for its entrypoint."""
    start, engine = 0, _entrypoint(image)
    for at, (before, word) in enumerate(pairwise(["", *words]), 1):
        if program := _program(before.rpartition("/")[2], word):
            start, engine = at, program
            break
    is_docker = any(each in (("docker", "run"), ("podman", "run")) for each in pairwise(words))
    at_image = _image_position(words[: start or None]) if is_docker else None
    if at_image is not None:
        image = words[at_image]
        start, engine = start or at_image + 1, engine or _entrypoint(image)
    if not engine:
        return None
    stated = _assignments([word for word in words[:start] if _ASSIGNMENT.fullmatch(word)], words[:start])
    options = [word.partition("=")[0] for word in words[: at_image or 0] if word.startswith("-")]
    ignored = [each for each in options if each not in ("-e", "--env")]
    return Command(engine, words[start:], dict(env or {}) | stated, image, ignored)


def as_the_kubelet_expands(words: Sequence[str], variables: Mapping[str, str]) -> list[str]:
    known = _Variables(variables)
    return [re.sub(r"\$\((\w+)\)", lambda found: known.read(found[1]), word) for word in words]


def split(text: str, variables: Mapping[str, str]) -> list[str]:
    """The words of a list of flags."""
    known = _Variables(variables)
    return [word for line in _lines(text) for raw in line for word in _expanded(raw, known)]


def _lines(text: str) -> Iterator[list[str]]:
    """Each simple command's words, with their quotes."""
    if len(text) > MAX_CHARACTERS:
        raise CannotImport(f"the text is longer than {MAX_CHARACTERS >> 10} KiB; give only the command line")
    # People paste spaces and comments after a backslash, and Markdown's fences.
    text = re.sub(r"(?m)^[^\S\n]*```.*$", "", re.sub("\r\n?", "\n", text))
    text = re.sub(r"\\[^\S\n]*(?:#[^\n]*)?\n(?:[^\S\n]*#[^\n]*\n)*", " ", text)
    at, words = 0, list[str]()
    while at < len(text):
        if not (piece := _PIECE.match(text, at)):
            if not text[at:].strip("\\"):
                break
            raise CannotImport(f"a {text[at]} is never closed; close it")
        at = piece.end()
        if piece["word"]:
            words.append(piece["word"])
        # A line that begins with a flag goes on from the last, though its backslash is missing.
        elif piece["end"] and words and not re.compile(r"\s*--?[A-Za-z]").match(text, at):
            yield words
            words = []
    if words:
        yield words


def _expanded(raw: str, variables: _Variables) -> list[str]:
    def part(found: re.Match[str]) -> str:
        if found[1] is None:
            return found[0]
        if found[0].startswith('"'):
            return shlex.quote(variables.substituted("".join(shlex.split(found[0]))))
        return variables.substituted(found[0])

    try:
        text = _SINGLE_QUOTED.sub(part, raw)
        return [" ".join(shlex.split(text))] if _ASSIGNMENT.match(raw) else shlex.split(text)
    except ValueError:
        raise CannotImport("a variable's value has a stray quote; write the command line out") from None


def _assignments(words: Sequence[str], among: Sequence[str] = ()) -> dict[str, str]:
    """Those with which `words` begin, less any that is the value of an option in `among` other than -e."""
    values = {word for before, word in pairwise(among) if re.match(r"(?!-e$|--env$)-[-\w]+$", before)}
    found = {}
    for word in words:
        if not (assignment := _ASSIGNMENT.fullmatch(word)):
            break
        if word not in values:
            found[assignment[1]] = assignment[2]
    return found


def _program(before: str, word: str) -> str:
    ends = (before, word), ("", word.rpartition("/")[2])
    return next((name for name, each in READERS.items() if any(end in each.programs for end in ends)), "")


def engine_of(image: str) -> str:
    repository = image.partition("@")[0].rpartition("/")[2].partition(":")[0]
    return next((name for name, each in READERS.items() if each.image in repository), "")


def _entrypoint(image: str) -> str:
    engine = engine_of(image)
    return engine if engine and READERS[engine].has_entrypoint else ""


def _image_position(words: Sequence[str]) -> int | None:
    return next(
        (at for at, word in enumerate(words) if _IMAGE.fullmatch(word[:512]) and engine_of(word)), None
    )
