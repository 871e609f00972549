"""A Snapshot into objects that exist."""
