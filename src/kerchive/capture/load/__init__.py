"""A Snapshot to a new model."""
