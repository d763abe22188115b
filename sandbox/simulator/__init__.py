"""An engine without a model, for tests of faults and scale.

The modules here know no engine's protocol. Each protocol is a package beside them, such as `vllm`.
"""
