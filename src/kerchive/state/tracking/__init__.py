"""Following what changes under a model, a data source or a callback while `fit` runs."""
