"""The run folder: its manifest, traces and labels, and all that reads them without a model."""
