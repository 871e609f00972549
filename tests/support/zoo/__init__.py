"""Models that are hard to save. Nothing here is registered, and few classes have a get_config."""
