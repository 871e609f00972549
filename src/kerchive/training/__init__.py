"""`Run` and `Checkpoint`, which save a training run and resume it."""
