"""`make soak`: streaming load on simulated engines in real pods, while they are frozen, killed and deleted."""
