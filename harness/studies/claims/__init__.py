"""Minimal pairs on a model, and the experiments that test a registered claim."""
