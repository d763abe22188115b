"""Tandem beside the Rust routers and HAProxy, on loopback. docs/internals/benchmarks.md has the method."""
