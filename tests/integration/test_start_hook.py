"""The engine container's postStart hook, run as the kubelet would, on a folder of its own."""

import subprocess

import pytest

from tandem.state import STARTED_MARKER
from tests.support.rendering import engine


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_killed_engines_tier_is_swept_from_shared_memory_at_the_next_start(nodes, tmp_path):
    pool = {"offload": {"cpu": "1Gi"}, "parallelism": {"tensor": 2, "nodes": nodes}}
    hook = engine(engine={"version": "0.30.0"}, decode=pool)["lifecycle"]["postStart"]["exec"]["command"]
    for name in ("vllm_offload_1.mmap", "other"):
        (tmp_path / name).touch()

    here = [word.replace("/dev/shm", str(tmp_path)).replace("/run/tandem", str(tmp_path)) for word in hook]
    subprocess.run(here, check=True)

    assert {path.name for path in tmp_path.iterdir()} == {"other"} | (
        {STARTED_MARKER} if nodes > 1 else set()
    )
