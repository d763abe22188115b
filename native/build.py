"""Compiles the code that every request passes through, with mypyc: `python native/build.py FOLDER`.

FOLDER gets only the extension modules. Laid over the package, they are imported instead of their sources.
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

from mypyc.build import mypycify
from setuptools import setup

PACKAGE = Path(__file__).resolve().parent.parent / "operator/tandem"

# A compiled class can be inherited only by another. mypyc drops the annotations that msgspec decodes by,
# so a module with a Struct cannot be here.
MODULES = """
    engines/fields engines/route
    proxy/auth proxy/base proxy/clock proxy/frames proxy/header_names proxy/live proxy/members
    proxy/metrics proxy/pipeline
    proxy/pod proxy/prefiller proxy/request proxy/runtime proxy/sse proxy/stream
    proxy/prompt/hashes proxy/prompt/hints proxy/prompt/tokens
    proxy/relay/bodies proxy/relay/limits
    proxy/relay/client proxy/relay/exchange proxy/relay/headers proxy/relay/protocol proxy/relay/server
    proxy/router/app proxy/router/backend proxy/router/index proxy/router/pipeline proxy/router/scheduler
    proxy/router/backlog proxy/router/dispatch proxy/router/ejection proxy/router/parse proxy/router/request
    proxy/router/summaries proxy/router/table proxy/router/forward proxy/router/journal proxy/router/resume
    proxy/usage proxy/spending proxy/router/usage_stream proxy/router/accounting proxy/router/limits
    proxy/sidecar/fair_queue proxy/sidecar/batch_limit proxy/sidecar/turns proxy/sidecar/tenancy
    proxy/router/adapters proxy/router/views proxy/router/canary proxy/endpoint/app proxy/endpoint/pipeline
    proxy/router/affinity proxy/router/prediction proxy/sidecar/prompt_queue proxy/sidecar/timings
    proxy/sidecar/admission proxy/sidecar/app proxy/sidecar/engine_client proxy/sidecar/pipeline
    proxy/sidecar/request proxy/sidecar/restream proxy/sidecar/multinode/worker
    proxy/sidecar/resume/recorder proxy/sidecar/resume/stages
    proxy/sidecar/handoff/base proxy/sidecar/handoff/concurrent proxy/sidecar/handoff/pairs
    proxy/sidecar/handoff/pull_watchdog proxy/sidecar/handoff/slot_files proxy/sidecar/handoff/two_step
    proxy/sidecar/handoff/named_transfer proxy/sidecar/handoff/usage
"""
_DIRECT_CALLS = ["-fno-semantic-interposition", "-fno-plt"]


def build(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        shutil.copytree(PACKAGE, "tandem")
        sources = [f"tandem/{module}.py" for module in MODULES.split()]
        extensions = mypycify(sources, group_name="tandem.native", opt_level="2", debug_level="0")
        for extension in extensions:
            extension.extra_compile_args += _DIRECT_CALLS
        command = ["-q", "build_ext", "--build-lib", str(folder)]
        setup(ext_modules=extensions, packages=[], script_args=command)


if __name__ == "__main__":
    build(Path(sys.argv[1]).resolve())
