"""Data, metrics, checkpoints, gradient sync and optimizer helpers. None imports another."""
