"""Ties the shared fixtures to pytest and pytest-xdist. docs/internals/sandbox.md describes them."""

import contextlib
import signal
from collections.abc import Generator
from pathlib import Path

import pytest

from sandbox.cluster.namespace import Namespace
from sandbox.cluster.operator import Operator
from sandbox.process import SandboxError
from tests.support.run import Run

pytest_plugins = ["tests.support.cluster", "tests.support.volcano"]

RUN = pytest.StashKey[Run]()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "alone: no other test runs meanwhile, e.g. since it stops the operator"
    )
    config.addinivalue_line("markers", "long: `make test-cluster` runs it, and `make test` does not")
    config.addinivalue_line("markers", "vllm: runs on real vLLM")
    if worker := getattr(config, "workerinput", None):
        config.stash[RUN] = Run(Path(worker["run"]))
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as on Ctrl-C
    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    config.stash[RUN] = stack.enter_context(Run.begin())


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node) -> None:
    node.workerinput["run"] = str(node.config.stash[RUN].directory)


@pytest.fixture(scope="session")
def test_run(pytestconfig: pytest.Config) -> Run:
    return pytestconfig.stash[RUN]


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    items.sort(key=_is_alone)  # last, when they hold up the fewest others


@pytest.hookimpl(wrapper=True, tryfirst=True)  # first, so that waiting for a turn is not timed
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    with item.config.stash[RUN].turn(alone=_is_alone(item)):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """A failed test's report shows each namespace that it used, and what the operator logged of it."""
    report = yield
    if report.failed and report.when != "teardown":
        for value in getattr(item, "funcargs", {}).values():
            if isinstance(value, Namespace):
                with contextlib.suppress(SandboxError):
                    report.sections.append((f"namespace {value.namespace}", value.diagnostics()))
                    lines = Operator(value.cluster).logs().splitlines()
                    ours = [line for line in lines[:-20] if value.namespace in line]
                    report.sections.append(("operator", "\n".join(ours[-40:] + lines[-20:])))
    return report


def _is_alone(item: pytest.Item) -> bool:
    return item.get_closest_marker("alone") is not None
