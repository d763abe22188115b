"""`python -m sandbox.simulator [ENGINE] WORDS`: an engine's own command line. By default vLLM's."""

import asyncio
import importlib
import os
import sys

from sandbox.simulator.faults import Faults

ENGINES = ("vllm", "sglang", "trtllm", "triton")

if __name__ == "__main__":
    words = sys.argv[1:]
    engine = words.pop(0) if words and words[0] in ENGINES else "vllm"
    server = importlib.import_module(f"sandbox.simulator.{engine}.server")
    sys.exit(asyncio.run(server.serve(words, os.environ, Faults.at_start(os.environ))))
