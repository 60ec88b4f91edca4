"""What makes and checks runs: rollouts, plain prompts, imports, recapture and the audit."""
