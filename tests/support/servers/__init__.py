"""Real servers on loopback, each a context manager that installs it if need be."""
