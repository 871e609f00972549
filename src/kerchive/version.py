"""The version of kerchive."""

__version__ = "0.2.0"
