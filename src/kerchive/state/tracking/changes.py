"""What has changed under an object, as a checkpoint stores it. Files hold these names."""

from typing import Any

from msgspec import Struct

# The one key of a dict in `ObjectState.made` that stands for an object. It has its class's path.
INSTANCE_OF = "@instance of"


class Order(Struct):
    """A collection whose rows are those of another, or its own, in another order."""

    # The path that the rows had when training began. A data source's is below "@x" or "@val_x".
    source: str
    # For each row, its place among those rows, once they are sorted by their digests.
    ranks: Any


class Edit(Struct):
    """The numbers that have changed in one column of a collection, or in an array."""

    column: str
    # None stands for all of the column.
    positions: Any
    numbers: Any


class ObjectState(Struct):
    """What has changed under a model, a data source or a callback since training began.

    Each path leads from that object to a member.
    """

    # The content of plain data and variables, and what the getters of accessors gave.
    values: dict[str, Any] = {}
    orders: dict[str, Order] = {}
    edits: dict[str, list[Edit]] = {}
    # Each table as its columns.
    tables: dict[str, Any] = {}
    # What each member must come back to whose content is not in `values`.
    digests: dict[str, str] = {}
    # The members whose values are what a getter gave.
    accessors: list[str] = []
    # The places in the values where None stands for a credential.
    redacted: list[str] = []
    # The key of each member that was not there at first.
    added: dict[str, Any] = {}
    removed: list[str] = []
    # For a dict whose keys have another order now, their names.
    key_orders: dict[str, list[str]] = {}
    # The members that hold a new object. Others may still hold the first one.
    replaced: list[str] = []
    # For a member that had no such object at first: an empty container, a generator's kind, or
    # an `INSTANCE_OF`.
    made: dict[str, Any] = {}
    # For a member that holds the object that another had at first, and one that another has now.
    moved: dict[str, str] = {}
    links: dict[str, str] = {}
    # False if it does not list all changes, so that those that it lacks are not taken back.
    is_complete: bool = True

    def paths(self) -> set[str]:
        """The members that have changed."""
        contents = *self.values, *self.orders, *self.edits, *self.digests
        return {*contents, *self.made, *self.moved, *self.links}
