"""Finding the state under live objects, and giving each piece of it a path."""
