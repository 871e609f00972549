"""Files that Keras 1, 2 and 3 wrote, turned into our own forms by rewriting data alone."""
