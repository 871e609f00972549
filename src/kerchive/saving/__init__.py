"""The path from live objects to a committed file, which every kind of save takes."""
