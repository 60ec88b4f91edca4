"""Pre-registered causal claims: what one states, how its evidence is judged, and the ledger of attempts."""
