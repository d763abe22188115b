"""The operator at 100 and at 1,000 services, on a real API server. docs/scale.md has the method."""
