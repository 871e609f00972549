"""The records of an architecture to a new model."""
