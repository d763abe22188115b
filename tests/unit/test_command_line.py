"""What all commands share: help, kubectl's flags and colour."""

import io
import re
import shlex

import pytest

from tandem import __version__
from tandem.cli import command_first, main, parser_for
from tandem.cli.colour import coloured
from tandem.cli.commands import COMMANDS, FOR_PODS, FOR_USERS
from tests.support.rendering import ROOT

EXAMPLES = [line for _, *lines in COMMANDS.values() for line in lines if not line.startswith("#")]


@pytest.mark.parametrize("example", EXAMPLES)
def test_every_example_is_in_the_help_and_parses(example, capsys):
    words = shlex.split(re.search(r"tandem ([^|>)#]*)", example)[1])

    assert parser_for(words[0]).parse_args(words).run
    with pytest.raises(SystemExit):
        main([words[0], "--help"])
    assert example in capsys.readouterr().out


def test_as_a_plugin_the_help_says_kubectl_tandem(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["/bin/kubectl-tandem"])

    assert main() == 2
    text = capsys.readouterr().err
    assert text.startswith("usage: kubectl tandem ") and "\n  kubectl tandem validate -f" in text


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"tandem {__version__}\n"


@pytest.mark.parametrize(
    "line",
    [
        "status qwen -n status --context c",
        "-n status --context=c status qwen",
        "--context c status --namespace=status qwen",
    ],
)
def test_kubectls_flags_stand_before_or_after_the_command(line):
    words = command_first(line.split())

    args = parser_for(words[0]).parse_args(words)

    assert (args.name, args.namespace, args.context) == ("qwen", "status", "c")


def test_the_manual_lists_every_command():
    listed = re.findall(r"^\| `tandem (\w+)", (ROOT / "docs/reference/commands.md").read_text(), re.MULTILINE)

    assert listed == list(COMMANDS)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "env", "has_colour"),
    [
        (Terminal, {}, True),
        (io.StringIO, {}, False),
        (Terminal, {"NO_COLOR": "1"}, False),
        (Terminal, {"TERM": "dumb"}, False),
    ],
)
def test_colour_is_only_for_a_terminal(monkeypatch, tmp_path, stream, env, has_colour):
    monkeypatch.setattr("os.environ", env)
    monkeypatch.setattr("sys.stderr", output := stream())

    assert main(["validate", "-f", str(tmp_path / "absent.yaml")]) == 1

    assert ("\x1b" in output.getvalue()) == has_colour


def test_colour_changes_no_word(monkeypatch):
    monkeypatch.setattr("os.environ", {})
    text = "  Ready        True\n  Stalled      True     CrashLoop\np  proven 1 GB/s  BROKEN\nWarnings:"

    painted = coloured(text, Terminal())

    assert re.findall(r"\x1b\[(3\d)m", painted) == ["32", "31", "32", "31", "33"]
    assert re.sub(r"\x1b\[\d+m", "", painted) == text


def test_the_help_keeps_the_commands_that_pods_run_apart(capsys):
    main([])

    for_users, for_pods = capsys.readouterr().err.split("commands that pods run:")
    listed = [re.findall(r"^    (\w+)\s", part, re.MULTILINE) for part in (for_users, for_pods)]
    assert listed == [list(FOR_USERS), list(FOR_PODS)]
