"""Other tools' formats, to and from a live model."""
