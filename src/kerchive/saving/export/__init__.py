"""Saving in another tool's format, and saying what that loses."""
