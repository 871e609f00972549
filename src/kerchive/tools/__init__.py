"""Looking at files and converting them: `open`, `verify`, `diff` and `convert`."""
