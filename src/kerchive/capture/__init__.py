"""Live objects to and from a Snapshot."""
