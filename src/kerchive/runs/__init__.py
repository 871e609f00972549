"""A folder of checkpoints: naming, finding, committing and pruning them. No model is needed."""
