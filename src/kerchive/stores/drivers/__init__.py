"""One module for each kind of store. Each has a `connect`, and is imported when a URL needs it."""
