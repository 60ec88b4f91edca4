"""Questions asked of runs: probes, the guard, claims and the memory study."""
