"""A local cluster, real CPU engines and an engine simulator, for the demo and the tests."""
