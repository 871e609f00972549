"""`save` and `save_async`: the path from live objects to a committed file."""
