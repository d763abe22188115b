"""Tandem beside the Rust routers and HAProxy, on loopback. docs/benchmarks.md has the method."""
