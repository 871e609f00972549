"""`save`, `load`, `restore` and their kin: where live objects meet stored bytes."""
