"""Every command line of vLLM's own recipes, restated as an InferenceService: `make test-recipes`."""

import os
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import pytest

from tandem.engines.vllm.engine import VLLM
from tandem.importing import convert
from tandem.importing.draft import CannotImport
from tandem.validate.check import Checked, check
from tests.support.rendering import manifest
from tests.upstream import recipe_commands
from tests.upstream.restate import connectors, restate, settings

pytestmark = pytest.mark.skipif(
    not os.environ.get("RECIPES"), reason="set RECIPES to a checkout of vllm-project/recipes"
)

BLANK = re.compile(r"<\w+>|\$\{?[A-Za-z]")  # for the reader to fill in


@dataclass
class Restated:
    source: str
    words: tuple
    model: str
    flags: dict
    role: str
    checked: Checked


@pytest.fixture(scope="module")
def restated():
    checkout = Path(os.environ["RECIPES"])
    commands = dict.fromkeys((*recipe_commands.composed(checkout), *recipe_commands.written(checkout)))
    found = []
    for command in commands:
        model, flags = settings(command.words)
        if model and not BLANK.search(f"{model} {flags}"):
            spec, role = restate(model, flags)
            spec["engine"]["version"] = VLLM.default_version
            found.append(Restated(command.source, command.words, model, flags, role, check(manifest(**spec))))
    assert found, f"{checkout} holds no recipe"
    print(f"\n{len(found)} command lines, and {len(commands) - len(found)} more with a blank to fill in")
    return found


def test_at_least_99_in_100_validate(restated):
    valid = sum(not each.checked.errors for each in restated)
    print(f"{valid} validate")

    assert valid >= 0.99 * len(restated)


def test_each_renders_the_flags_that_it_began_with(restated):
    for each in (each for each in restated if each.checked.service):
        model, rendered = settings(VLLM.launch(each.checked.service, each.role).args)
        stated = comparable(each.flags)
        rendered = comparable(rendered)

        assert (model, {flag: rendered.get(flag) for flag in stated}) == (each.model, stated), each.source


def test_each_of_the_rest_is_refused_with_the_way_to_write_it(restated):
    for each in restated:
        for fault in each.checked.errors:
            print(f"{each.source}: {fault}")
            assert re.search(r"spec\.\w|parallelism\.\w|as fields and args", fault.fix)


def test_import_takes_99_in_100_and_renders_or_lists_each_flag(restated):
    imported = whole = 0
    for each in restated:
        try:
            result = convert.from_text(shlex.join(("vllm", "serve", *each.words)))
        except CannotImport as error:
            print(f"{each.source}: {error}")
            continue
        model, rendered = settings(VLLM.launch(check(result.manifest).service, each.role).args)
        stated, rendered = comparable(each.flags), comparable(rendered)
        # A flag may have been abbreviated.
        full = {
            flag: min((name for name in rendered if name.startswith(flag)), default="") for flag in stated
        }
        lost = [flag for flag in stated if rendered.get(full[flag]) != stated[flag]]
        imported, whole = imported + 1, whole + (not lost)

        assert model == each.model or model.startswith("/"), each.source
        assert len(lost) <= sum(note.startswith("dropped") for note in result.notes), (each.source, lost)
    print(f"{imported} are imported, and {whole} render every flag that they began with")

    assert imported >= 0.99 * len(restated)


def comparable(flags):
    """Tandem adds a lease to a hand-off, and leaves out a policy that is vLLM's default."""
    flags = dict(flags)
    if config := flags.get("--kv-transfer-config"):
        flags["--kv-transfer-config"] = [
            {"kv_load_failure_policy": "fail"}
            | each
            | {
                "kv_connector_extra_config": {"kv_lease_duration": 30}
                | each.get("kv_connector_extra_config", {})
            }
            for each in connectors(config)
        ]
    return flags
