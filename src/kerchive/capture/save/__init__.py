"""Live objects to a Snapshot."""
