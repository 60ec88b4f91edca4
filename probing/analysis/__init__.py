"""From a dataset to a verdict and a trained probe. Start at `verdict`."""
