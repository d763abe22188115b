"""The kubelet rewrites `$(NAME)` and `$$` in commands, arguments and variables. This keeps text as it is."""

import re
from collections.abc import Collection, Iterable

from tandem.engines.interface import Expanded


def literal(text: str, references: Collection[str] = ()) -> str:
    """Text that the kubelet turns back into `text`, but for `$(NAME)` with a NAME in `references`."""

    def escape(match: re.Match[str]) -> str:
        return "$" if match[1] in references else "$$"

    return re.sub(r"\$(?=\(([^()]+)\)|[$(])", escape, text)


def literals(words: Iterable[str]) -> list[str]:
    return [str(word) if isinstance(word, Expanded) else literal(word) for word in words]
