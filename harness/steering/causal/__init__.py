"""`rollprobe causal`: whether a probe's direction causes a behaviour, or only predicts it."""
