"""Asks vLLM's own parser. Run it with the Python of a vLLM installation.

With one argument, it writes to that file what each flag takes: engines/vllm/values.txt holds the lines that
two releases share. With a JSON list of command lines as a second, it also writes whether each is accepted.
"""

import contextlib
import inspect
import json
import sys
from pathlib import Path

_TYPES = {"int": "int", "float": "float", "loads": "json", "parse_dataclass": "json"}


def kind(action):
    if action.nargs is not None:
        return {0: "switch", "+": "list"}.get(action.nargs)
    convert = action.type
    while inspect.isfunction(convert) and (
        inner := inspect.getclosurevars(convert).nonlocals.get("return_type")
    ):
        convert = inner
    # Choices with no type may depend on the platform, and those with a function have other spellings.
    if action.choices and convert in (str, int):
        return " ".join(["one-of", *(str(each) for each in action.choices if each not in (None, "None"))])
    return _TYPES.get(getattr(convert, "__name__", ""), "text")


def accepts(parser, words):
    with contextlib.suppress(SystemExit):
        return bool(parser.parse_args(["serve", "org/model", *words]))
    return False


if __name__ == "__main__":
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    top = FlexibleArgumentParser(prog="vllm")
    serve = ServeSubcommand().subparser_init(top.add_subparsers(dest="subparser"))
    flags = {"".join(each.option_strings[:1]): kind(each) for each in serve._actions}
    lines = sorted(f"{flag} {takes}" for flag, takes in flags.items() if takes and flag.startswith("--"))
    lines += [json.dumps([accepts(top, words) for words in json.loads(text)]) for text in sys.argv[2:]]
    Path(sys.argv[1]).write_text("\n".join(lines) + "\n")
