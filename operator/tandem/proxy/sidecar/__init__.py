"""The sidecar: owns an engine pod's ports, judges the engine's health, hands off KV, and drains."""
