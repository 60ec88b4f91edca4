"""Engines on Ray. Only `--workers` imports this."""
