"""Thin adapters that put kerchive behind other libraries' calls."""
