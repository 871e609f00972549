"""The public calls, each in a file of its name."""
