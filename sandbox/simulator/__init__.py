"""An engine without a model, for tests of faults and scale.

The modules here are what engines share. Each engine is a package beside them, such as `vllm`.
"""
