"""Keras configs of any age, rewritten as the records of an architecture."""
