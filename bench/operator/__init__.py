"""The operator at 100 and at 1,000 services, on a real API server. docs/internals/scale.md has the method."""
