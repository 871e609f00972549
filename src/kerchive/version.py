"""The version of kerchive."""

__version__ = "0.1.0"
