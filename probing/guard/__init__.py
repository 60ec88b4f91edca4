"""From probes' scores to decisions, and what those decisions save and lose."""
