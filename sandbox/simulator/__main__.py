"""`python -m sandbox.simulator serve MODEL --flags`: the command line of `vllm`."""

import asyncio
import os
import sys

from sandbox.simulator.faults import Faults
from sandbox.simulator.vllm import options, server

if __name__ == "__main__":
    sys.exit(asyncio.run(server.serve(options.parse(sys.argv[1:], os.environ), Faults.at_start(os.environ))))
