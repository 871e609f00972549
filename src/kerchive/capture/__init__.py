"""Live objects to and from a Snapshot.

The groups are layers: `state` finds the state; `save`, `restore` and `tracking` use it and not each
other; `load` builds a new model and then restores into it.
"""
