"""Latency targets: what the routers and engines measure, the replicas that would meet them, and advice."""
