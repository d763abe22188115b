"""`make soak`: streaming load on simulated engines in pods that are frozen, killed and deleted."""
