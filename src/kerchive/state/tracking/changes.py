"""What has changed under an object, as a checkpoint stores it. Files hold these names."""

from typing import Any

from msgspec import Struct

# The names and keys that lead from an object to a member under it.
Path = tuple[Any, ...]


class ObjectState(Struct):
    """What has changed under a model, a data source or a callback since training began."""

    values: dict[Path, Any] = {}
    # Members that were not there at first.
    added: list[Path] = []
    # Containers and arrays that are still the first ones, which others may share.
    in_place: list[Path] = []
    # Lists of indices, whose values are stored as arrays.
    lists: list[Path] = []
    # Members whose values are what a getter gave, as for a random generator.
    cells: list[Path] = []
    # Members that now hold the object that another member had at first.
    moved: dict[Path, Path] = {}
    # Members whose content cannot be stored. Each must come back to this digest by other means.
    digests: dict[Path, str] = {}
    # False if only the object's own attributes were looked at.
    is_complete: bool = True
