"""Runs of checkpoints, and the callback that resumes `fit` from them."""
