"""Probes as a guard: on chat messages, live in rollouts, and across environments. It detects and never steers."""
