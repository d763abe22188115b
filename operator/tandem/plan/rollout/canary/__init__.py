"""`rollout.canary`: how many replicas each side has, how they compare, and whether the rollout goes on."""
