"""How a model is made: recording that, checking what a file would build, and building it."""
