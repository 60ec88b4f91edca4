"""Traces made elsewhere: their formats, and their tokens in this model's template."""
