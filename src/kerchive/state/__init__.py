"""The state under live objects: finding it, taking a Snapshot of it, and restoring it."""
