"""The files that Keras 1, 2 and 3 write, read by rewriting data alone."""
