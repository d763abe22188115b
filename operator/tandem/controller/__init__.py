"""The operator: the only code that writes to a cluster."""
