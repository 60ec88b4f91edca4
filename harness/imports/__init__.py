"""Traces made elsewhere, and more captures for stored ones: known tokens forced through the model."""
