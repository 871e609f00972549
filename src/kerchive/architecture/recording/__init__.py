"""Live objects to the records of an architecture."""
