from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.dataplane import Rig


@pytest.fixture
def background():
    with ThreadPoolExecutor(128) as pool:
        yield pool.submit


@pytest.fixture
def rig(tmp_path, background):  # the rig ends first, and so ends whatever still waits in the background
    with Rig(tmp_path) as rig:
        yield rig
        logs = {part.name: part.log() for part in (*rig.sidecars, *rig.routers) if part.process}
        for name, log in logs.items():
            print(f"--- {name}\n{log[-4000:]}")
        assert not [name for name, log in logs.items() if "Traceback" in log]
