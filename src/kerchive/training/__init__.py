"""`Checkpoint`, the callback that saves a `fit` and resumes it."""
