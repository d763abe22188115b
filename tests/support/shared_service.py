"""Fixtures for a test module whose tests share one service, given by its own `deployed` fixture.

They are in no conftest.py, where `namespace` would replace the fresh one that the folder's other tests get.
"""

import pytest


@pytest.fixture
def service(deployed):
    deployed.wait_ready()
    return deployed


@pytest.fixture
def namespace(deployed):
    """So that a failure shows its pods."""
    return deployed.namespace
