"""Knowledge of an engine stays in its folder. Comments and docstrings may still give examples."""

import ast
import re

import pytest

from tandem.engines.catalog import ENGINES
from tests.support.rendering import ROOT

SOURCE = ROOT / "operator/tandem"
NAMES = {name: name for name in ENGINES} | {"trtllm": "trtllm|tensorrt", "llamacpp": r"llama\.?cpp"}
ALLOWED = {
    "engines/catalog.py": set(ENGINES),
    "api/spec.py": set(ENGINES),  # the enum, its default, and the field engine.triton
    "api/triton.py": {"triton"},  # that field's model
    "cli/commands.py": {"vllm"},  # an example in the help
    "cli/cluster/report.py": {"vllm"},  # the default type, for a spec that was not parsed
    # Import fills in a spec, and so stands above the engines. It has a catalog and a file for each.
    "importing/engines/catalog.py": set(ENGINES),
    **{f"importing/engines/{name}.py": {name} for name in ENGINES},
    "importing/kserve.py": {"vllm"},  # the engine that KServe runs
    "engines/triton/": {"trtllm"},  # Triton runs TensorRT-LLM as its back end
    "engines/sglang/flags.py": {"triton"},  # a flag that is about the kernel language of that name
}


def words(source):
    """Every identifier, imported module and string of the code."""
    tree = ast.parse(source)
    statements = [node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)]
    docstrings = {node for node in statements if isinstance(node, ast.Constant)}
    for node in ast.walk(tree):
        if node not in docstrings:
            for _, value in ast.iter_fields(node):
                if isinstance(value, str | bytes):
                    yield value if isinstance(value, str) else value.decode("latin-1")


def leaks(path, source):
    folder = re.match(r"engines/(\w+)/", path)
    allowed = {name for prefix, names in ALLOWED.items() if path.startswith(prefix) for name in names}
    found = list(words(source))
    if folder:
        allowed.add(folder[1])
        # The fix for a fault may be to use another engine.
        found = [word for word in found if " " not in word]
    text = "\n".join(found).lower()
    return {name for name, pattern in NAMES.items() if name not in allowed and re.search(pattern, text)}


def modules():
    return {path.relative_to(SOURCE).as_posix(): path.read_text() for path in SOURCE.rglob("*.py")}


def test_no_engine_is_named_outside_its_folder():
    sources = modules()
    assert "render/revision.py" in sources
    assert {path: names for path, source in sources.items() if (names := leaks(path, source))} == {}


@pytest.mark.parametrize(
    ("path", "source", "expected"),
    [
        ("render/a.py", 'if kind == "vllm": pass', {"vllm"}),
        ("render/a.py", "from tandem.engines.sglang import launch", {"sglang"}),
        ("proxy/a.py", 'PREFIX = b"vllm:"', {"vllm"}),
        ("plan/a.py", "spec.engine.triton", {"triton"}),
        ("plan/a.py", 'reason = f"llama.cpp has no {thing}"', {"llamacpp"}),
        ("engines/sglang/a.py", "from tandem.engines.vllm import flags", {"vllm"}),
        ("engines/sglang/a.py", 'fix = "set engine.type to vllm"', set()),
        ("render/a.py", '"""Such as vLLM."""  # or SGLang', set()),
    ],
)
def test_a_leak_is_found_in_code_but_not_in_prose(path, source, expected):
    assert leaks(path, source) == expected


def test_the_source_asks_the_engine_for_the_connector():
    """`Service.connector` is kept for other programs, and is wrong for some engines."""
    assert [path for path, source in modules().items() if re.search(r"service\.connectors?\b", source)] == []
