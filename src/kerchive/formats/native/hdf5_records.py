"""Write HDF5's records in its earliest structures, which are the ones that every reader knows.

They follow the HDF5 File Format Specification, with addresses of 8 bytes and the sizes of node that
the HDF5 library chooses. That library cannot be told where a dataset's bytes belong, and it takes
several times as long.
"""

import functools
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kerchive.snapshot import regions
from kerchive.snapshot.regions import Shape
from kerchive.stores.streams import HDF5_SIGNATURE

SUPERBLOCK_BYTES = 96
_NOWHERE = 2**64 - 1
# The most entries in a leaf of a group, in a node of a group's tree and in one of a tree of chunks.
_LEAF_ENTRIES, _GROUP_FANOUT, _CHUNK_FANOUT = 8, 32, 64
_GROUP_TREE, _CHUNK_TREE = 0, 1
_ENTRY = struct.Struct("<QQI4xQQ")
_NODE_HEAD = struct.Struct("<4sBBHQQ")
_HEAP_HEAD = struct.Struct("<4s4xQQQ")
_TEXT_HEAD = struct.Struct("<H6xQ")
_SMALLEST_TEXT_HEAP = 4096
_NO_FREE_BLOCK = 1

# The types of an object header's messages.
_DATASPACE, _DATATYPE, _FILL_VALUE, _LAYOUT, _ATTRIBUTE, _SYMBOL_TABLE = 1, 3, 5, 8, 12, 17
# A string of variable length, which is a sequence of bytes in ASCII or in UTF-8.
_BYTE = bytes.fromhex("10000000 01000000 00000800")
_ASCII = bytes.fromhex("19010000 10000000") + _BYTE
_UTF8 = bytes.fromhex("19010100 10000000") + _BYTE


class Constant(NamedTuple):
    """An attribute's value that has a fixed size."""

    datatype: bytes
    shape: Shape
    content: bytes


# Text gets the type that h5py gives it.
Attributes: TypeAlias = Mapping[str, str | bytes | list[bytes] | Constant]


class Node(NamedTuple):
    """A group or a dataset: where its header starts and ends, and a group's tree and heap."""

    start: int
    end: int
    tree: int = 0
    heap: int = 0


def datatype(h5py_type: Any) -> bytes:
    """The datatype message for one of h5py's low-level types."""
    return bytes(h5py_type.encode()[2:])


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 8)


def _message(kind: int, body: bytes) -> bytes:
    return struct.pack("<HH4x", kind, len(body) + -len(body) % 8) + _padded(body)


def _dataspace(shape: Shape) -> bytes:
    return struct.pack(f"<BB6x{len(shape)}Q", 1, len(shape), *shape)


@functools.lru_cache(1024)
def _description(kind: bytes, shape: Shape) -> bytes:
    """The three messages that a dataset of this type and shape starts with."""
    no_fill_value = _message(_FILL_VALUE, bytes([2, 2, 2, 1, 0, 0, 0, 0]))
    return _message(_DATASPACE, _dataspace(shape)) + _message(_DATATYPE, kind) + no_fill_value


def _node_bytes(fanout: int, key_bytes: int) -> int:
    return _NODE_HEAD.size + fanout * (key_bytes + 8) + key_bytes


class Records:
    """The start of a file, up to its datasets' bytes. Members are made before their group."""

    def __init__(self, reserved: int) -> None:
        """`reserved` bytes behind the superblock are the caller's, and nothing refers to them."""
        self.image = bytearray(SUPERBLOCK_BYTES + reserved)
        # In the heap that takes texts now: its start and end, its free room, and its count.
        self._heap = self._heap_end = self._free = self._texts = 0
        # For each dataset with chunks: its shape, theirs, an element's size, and where its tree is.
        self._chunked: dict[Node, tuple[Shape, Shape, int, int]] = {}

    def _add(self, data: bytes, room: int = 0) -> int:
        """Append data, with zeros up to `room` bytes. Returns where it starts."""
        start = len(self.image)
        self.image += data.ljust(room, b"\0")
        return start

    def _header(self, count: int, messages: bytes, attributes: Attributes) -> tuple[int, int]:
        """Add an object header with `count` messages, and behind them the attributes."""
        for name, value in attributes.items():
            messages += self._attribute(name, value)
        head = struct.pack("<BxHII4x", 1, count + len(attributes), 0, len(messages))
        return self._add(head + messages), len(self.image)

    def _attribute(self, name: str, value: str | bytes | list[bytes] | Constant) -> bytes:
        if isinstance(value, str):
            value = Constant(_UTF8, (), self._text(value.encode()))
        elif isinstance(value, bytes):
            value = Constant(_ASCII, (), self._text(value))
        elif isinstance(value, list):
            value = Constant(_ASCII, (len(value),), b"".join(map(self._text, value)))
        parts = name.encode() + b"\0", value.datatype, _dataspace(value.shape)
        head = struct.pack("<Bx3H", 1, *map(len, parts))
        return _message(_ATTRIBUTE, head + b"".join(map(_padded, parts)) + value.content)

    def _text(self, text: bytes) -> bytes:
        """Put a text into a global heap, and return what refers to it."""
        # Each heap ends in an entry for its free room.
        size = _TEXT_HEAD.size + len(text) + -len(text) % 8
        if self._free + size + _TEXT_HEAD.size > self._heap_end:
            room = max(_SMALLEST_TEXT_HEAP, 16 + size + _TEXT_HEAD.size)
            self._heap = self._add(struct.pack("<4sB3xQ", b"GCOL", 1, room), room)
            self._heap_end, self._free, self._texts = self._heap + room, self._heap + 16, 0
        self._texts += 1
        at, self._free = self._free, self._free + size
        self.image[at : self._free] = _TEXT_HEAD.pack(self._texts, len(text)) + _padded(text)
        _TEXT_HEAD.pack_into(self.image, self._free, 0, self._heap_end - self._free)
        return struct.pack("<IQI", len(text), self._heap, self._texts)

    def dataset(
        self, kind: bytes, shape: Shape, nbytes: int, attributes: Attributes | None = None
    ) -> Node:
        """A dataset whose bytes lie in one piece. Unless it is empty, `place` must follow."""
        layout = _message(_LAYOUT, struct.pack("<BBQQ", 3, 1, _NOWHERE, nbytes))
        return Node(*self._header(4, layout + _description(kind, shape), attributes or {}))

    def chunked_dataset(
        self, kind: bytes, shape: Shape, chunk: Shape, width: int, attributes: Attributes
    ) -> Node:
        """A dataset in chunks, with elements of `width` bytes. `place` must follow."""
        nodes, count = 0, int(np.prod(regions.grid(shape, chunk)))
        while count > 1 or not nodes:
            nodes += (count := -(-count // _CHUNK_FANOUT))
        node_bytes = _node_bytes(_CHUNK_FANOUT, 8 * (len(shape) + 2))
        tree = self._add(b"", nodes * node_bytes)
        root, rank = len(self.image) - node_bytes, len(chunk) + 1
        layout = _message(_LAYOUT, struct.pack(f"<BBBQ{rank}I", 3, 2, rank, root, *chunk, width))
        node = Node(*self._header(4, layout + _description(kind, shape), attributes))
        self._chunked[node] = shape, chunk, width, tree
        return node

    def place(self, dataset: Node, offsets: Sequence[int]) -> None:
        """Say where a dataset's bytes are, or those of each of its chunks, in row order."""
        if dataset not in self._chunked:
            # The layout is the header's first message, and has two bytes before the address.
            struct.pack_into("<Q", self.image, dataset.start + 16 + 8 + 2, *offsets)
            return
        shape, chunk, width, tree = self._chunked[dataset]
        counts, steps = (*regions.grid(shape, chunk), 1), np.array([*chunk, width])
        corners = np.indices(counts).reshape(len(counts), -1).T * steps
        # A key is a chunk's size and its corner. One more key lies behind the last chunk.
        keys = np.zeros((len(offsets) + 1, len(counts) + 1), "<u8")
        keys[:-1, 0], keys[:-1, 1:], keys[-1, 1:] = steps.prod(), corners, corners[-1] + steps
        nodes = _tree(_CHUNK_TREE, _CHUNK_FANOUT, keys, np.array(offsets, "<u8"), tree)
        self.image[tree : tree + len(nodes)] = nodes

    def group(self, members: Mapping[str, Node], attributes: Attributes | None = None) -> Node:
        """A group with a hard link to each member."""
        # Names lie in a heap that starts with the empty one. A key is a leaf's last name.
        names, keys, leaves = bytearray(8), [0], []
        in_order = sorted((name.encode(), node) for name, node in members.items())
        for first in range(0, len(in_order), _LEAF_ENTRIES):
            entries = []
            for name, node in in_order[first : first + _LEAF_ENTRIES]:
                entries.append(self._link(last := len(names), node))
                names += _padded(name + b"\0")
            leaf = struct.pack("<4sBxH", b"SNOD", 1, len(entries)) + b"".join(entries)
            leaves.append(self._add(leaf, 8 + _LEAF_ENTRIES * _ENTRY.size))
            keys.append(last)
        names_at = len(self.image) + _HEAP_HEAD.size
        heap = self._add(_HEAP_HEAD.pack(b"HEAP", len(names), _NO_FREE_BLOCK, names_at) + names)
        self._add(_group_tree(keys, leaves, len(self.image)))
        tree = len(self.image) - _node_bytes(_GROUP_FANOUT, 8)
        table = _message(_SYMBOL_TABLE, struct.pack("<QQ", tree, heap))
        return Node(*self._header(1, table, attributes or {}), tree, heap)

    def _link(self, name: int, node: Node) -> bytes:
        """A group's entry for a node, whose header counts its links."""
        (links,) = struct.unpack_from("<I", self.image, node.start + 4)
        struct.pack_into("<I", self.image, node.start + 4, links + 1)
        return _ENTRY.pack(name, node.start, bool(node.tree), node.tree, node.heap)

    def finish(self, root: Node, end: int) -> None:
        """Write the superblock of a file whose last dataset ends at `end`."""
        sizes = struct.pack("<5xBBxHH4x", 8, 8, _LEAF_ENTRIES // 2, _GROUP_FANOUT // 2)
        addresses = struct.pack("<4Q", 0, _NOWHERE, end, _NOWHERE)
        self.image[:SUPERBLOCK_BYTES] = HDF5_SIGNATURE + sizes + addresses + self._link(0, root)


def _group_tree(keys: list[int], leaves: list[int], start: int) -> bytes:
    """The tree over a group's leaves."""
    if len(leaves) > _GROUP_FANOUT:
        as_rows = np.array(keys, "<u8")[:, None]
        return _tree(_GROUP_TREE, _GROUP_FANOUT, as_rows, np.array(leaves, "<u8"), start)
    # Nearly every group needs one node, which takes a tenth of the time without NumPy.
    numbers = [keys[0], *(n for pair in zip(leaves, keys[1:], strict=True) for n in pair)]
    head = _NODE_HEAD.pack(b"TREE", _GROUP_TREE, 0, len(leaves), _NOWHERE, _NOWHERE)
    node = head + struct.pack(f"<{len(numbers)}Q", *numbers)
    return node.ljust(_node_bytes(_GROUP_FANOUT, 8), b"\0")


def _tree(kind: int, fanout: int, keys: NDArray[Any], children: NDArray[Any], start: int) -> bytes:
    """The nodes of a B-tree that lies at `start`, level by level, with the root last.

    Each child lies between two rows of `keys`.
    """
    size, nodes = _node_bytes(fanout, keys[0].nbytes), list[bytes]()
    level = 0
    while len(children) > 1 or not nodes:
        firsts = range(0, len(children), fanout)
        addresses = [start + size * (len(nodes) + number) for number in range(len(firsts))]
        siblings = [_NOWHERE, *addresses, _NOWHERE]
        entries = np.column_stack([keys[:-1], children])
        for number, first in enumerate(firsts):
            own = entries[first : first + fanout]
            left, _, right = siblings[number : number + 3]
            head = _NODE_HEAD.pack(b"TREE", kind, level, len(own), left, right)
            last_key = keys[first + len(own)]
            nodes.append((head + own.tobytes() + last_key.tobytes()).ljust(size, b"\0"))
        keys, children, level = keys[[*firsts, -1]], np.array(addresses, "<u8"), level + 1
    return b"".join(nodes)
