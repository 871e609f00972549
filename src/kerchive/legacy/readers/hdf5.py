"""Read Keras's HDF5 layouts, taking nothing from outside the file."""

import functools
import itertools
import re
from collections.abc import Callable
from typing import Any, TypeVar

import h5py
import numpy as np
from h5py import h5t
from numpy.typing import NDArray

from kerchive.display import printable
from kerchive.errors import FormatError
from kerchive.formats.blocks import Extents
from kerchive.legacy.readers.stored import KerasContent, NamedArray, WeightTree
from kerchive.snapshot import buffers, dtypes, limits
from kerchive.snapshot.tensors import AnyArray
from kerchive.stores import Reader
from kerchive.stores.ranges import PagedStream, is_on_disk

Result = TypeVar("Result")

_FILTERS = (h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32)
# The most that deflate can make of one byte.
_EXPANSION = 1032
_DEEPEST = 200
# A weight of up to this size is read along with the list of weights.
_SMALL_BYTES = 256


def _text(value: Any) -> str:
    return value.decode("utf-8", "replace") if isinstance(value, bytes) else str(value)


def _attribute(group: Any, name: str) -> list[str] | None:
    """The texts of an attribute, or None. Keras splits a long one over numbered attributes."""
    chunks = itertools.takewhile(
        group.attrs.__contains__, (f"{name}{n}" for n in itertools.count())
    )
    names = [name] if name in group.attrs else list(chunks)
    if not names:
        return None
    found = (group.attrs[chunk] for chunk in names)
    return [_text(item) for v in found if not isinstance(v, h5py.Empty) for item in np.ravel(v)]


class _CheckedReader:
    """Reads groups and datasets, and refuses those that Keras never writes."""

    def __init__(self, name: str, reader: Reader) -> None:
        self._name, self._reader = name, reader
        self._tensors, self._room = 0, limits.unpacked_bytes(reader.size)
        self._pages, self._extents = PagedStream(reader), Extents(reader, name)

    def open(self) -> Any:
        return self.step(lambda: h5py.File(self._pages, "r"))

    def step(self, action: Callable[[], Result]) -> Result:
        """Run a use of h5py, which starts again whenever it needs more of a remote file."""
        before = self._tensors, self._room

        def attempt() -> Result:
            self._tensors, self._room = before
            return action()

        return self._pages.fetching(attempt)

    def json(self, group: Any, name: str) -> Any:
        found = _attribute(group, name)
        if not found:
            return None
        return limits.parse_json("".join(found).encode(errors="replace"), self._name, name)

    def expect(self, count: int) -> None:
        self._tensors += count
        if self._tensors > limits.TENSORS:
            limits.refuse(self._name, "the list of tensors", f"is longer than {limits.TENSORS:,}")

    def _refusal(self, path: str, what: str) -> FormatError:
        return FormatError(
            f"In {self._name}, {printable(path)} is {what}. Keras never writes that, and kerchive "
            "reads only plain bytes of the file itself."
        )

    def member(self, group: Any, path: str) -> Any:
        found = group.file if path.startswith("/") else group
        for name in filter(None, path.split("/")):
            link = found.get(name, getlink=True)
            if link is None:
                raise KeyError(f"it lists {path}, which is not there")
            if not isinstance(link, h5py.HardLink):
                raise self._refusal(path, "a soft or external link")
            found = found[name]
        return found

    def array(self, group: Any, name: str) -> AnyArray:
        return self.step(lambda: self._array(self.member(group, name)))

    def _check_storage(self, dataset: Any) -> int:
        """Refuse a dataset that is not plain bytes of this file, and return how many it has."""
        options = dataset.id.get_create_plist()
        filters = {options.get_filter(n)[0] for n in range(options.get_nfilters())}
        if options.get_external_count() or dataset.is_virtual:
            raise self._refusal(dataset.name, "stored in another file")
        if not filters <= {*_FILTERS, h5py.h5z.FILTER_LZF}:
            raise self._refusal(dataset.name, "stored through an unknown filter")
        stored: int = min(dataset.id.get_storage_size(), dataset.file.id.get_filesize())
        if dataset.nbytes > stored * (_EXPANSION if filters else 1) + (1 << 16):
            raise self._refusal(dataset.name, "larger than the bytes that it has")
        return stored

    def check_all(self, file: Any) -> None:
        """Apply the refusals to every link and dataset, whether or not anything lists it."""
        groups, seen = [file], {file.id}
        while groups:
            for member in self._members(groups.pop()).values():
                if isinstance(member, h5py.Dataset):
                    self._check_storage(member)
                elif isinstance(member, h5py.Group) and member.id not in seen:
                    seen.add(member.id)
                    groups.append(member)

    def _array(self, dataset: Any) -> AnyArray:
        stored = self._check_storage(dataset)
        self._room -= dataset.nbytes
        if self._room < 0:
            limits.refuse(self._name, "the weights", limits.UNPACKS_TOO_FAR)
        if dataset.dtype.kind in "OS":
            return dtypes.strings([bytes(item) for item in np.ravel(dataset[()])], dataset.shape)
        dtype = dataset.dtype.newbyteorder("=")
        # Keras stores bfloat16 as pairs of bytes.
        is_opaque = dtype.kind == "V" and dtype.itemsize == 2
        name = "bfloat16" if is_opaque else dtype.name
        if name not in dtypes.NUMERIC:
            raise self._refusal(dataset.name, f"of type {dtype}")
        if dataset.nbytes > _SMALL_BYTES:
            is_as_in_memory = is_opaque or dataset.id.get_type() == h5t.py_create(
                dtype, logical=True
            )
            offset = dataset.id.get_offset()
            if is_as_in_memory and offset is not None and stored == dataset.nbytes:
                return self._extents.add(offset, name, dataset.shape)
            if dataset.chunks and not is_on_disk(self._reader):
                # h5py would start again for each chunk.
                self._pages.fetch_all_but([])
        array: NDArray[Any] = buffers.aligned(dataset.nbytes).view(dtype).reshape(dataset.shape)
        if array.size:
            dataset.read_direct(array)
        return array.view(dtypes.NUMERIC[name])

    def listed(self, parent: Any, path: str) -> list[NamedArray]:
        """The weights that a group lists."""

        def names_in(group: Any) -> list[str]:
            if (names := _attribute(group, "weight_names")) is not None:
                return names
            # The first releases only counted.
            return [f"param_{n}" for n in range(min(group.attrs.get("nb_params", 0), len(group)))]

        group = self.step(lambda: self.member(parent, path))
        self.expect(len(names := self.step(lambda: names_in(group))))
        return [NamedArray(name, self.array(group, name)) for name in names]

    def _members(self, group: Any) -> dict[str, Any]:
        names = self.step(lambda: list(group))
        return {name: self.step(functools.partial(self.member, group, name)) for name in names}

    def tree(self, group: Any, into: WeightTree, seen: set[Any], depth: int = 0) -> None:
        if group.id in seen or depth > _DEEPEST:
            raise self._refusal(group.name, "a group that is reached twice, or nested too deeply")
        seen.add(group.id)
        for name, member in self._members(group).items():
            if isinstance(member, h5py.Dataset):
                raise self._refusal(member.name, "a dataset outside a group named vars")
            if name == "vars":
                keys: list[str] = self.step(functools.partial(list, member))
                self.expect(len(keys))
                into.is_named = self.step(functools.partial(member.attrs.__contains__, "name"))
                into.variables |= {key: self.array(member, key) for key in keys}
            else:
                self.tree(member, into.at(name), seen, depth + 1)


def read_tree(source: Reader, name: str, into: WeightTree) -> None:
    """Add the weights in a `.weights.h5` file to a tree. Large ones are read when needed."""
    reader = _CheckedReader(name, source)
    with reader.open() as file:
        reader.step(lambda: reader.tree(file, into, set()))


def check_whole(source: Reader, name: str) -> None:
    """Raise if any part of an HDF5 file leads outside it, so that another reader may have it."""
    reader = _CheckedReader(name, source)
    with reader.open() as file:
        reader.step(lambda: reader.check_all(file))


def read(source: Reader, name: str) -> KerasContent:
    """The content of any HDF5 file that Keras writes. Large weights are read when needed."""
    reader = _CheckedReader(name, source)
    with reader.open() as file:
        return reader.step(lambda: _content(reader, file, name))


def _content(reader: _CheckedReader, file: Any, name: str) -> KerasContent:
    stored = KerasContent(name)
    weights = reader.member(file, "model_weights") if "model_weights" in file else file
    for group in (weights, file):
        stored.keras = "".join(_attribute(group, "keras_version") or stored.keras)
        stored.backend = "".join(_attribute(group, "backend") or stored.backend)
    stored.config = reader.json(file, "model_config")
    stored.training = reader.json(file, "training_config")
    layers = _attribute(weights, "layer_names")
    if layers is None and "nb_layers" in weights.attrs:
        layers = [f"layer_{n}" for n in range(min(weights.attrs["nb_layers"], len(weights)))]
    if layers is not None:
        stored.groups = {n: reader.listed(weights, n) for n in layers}
        if "top_level_model_weights" in weights:
            stored.own = reader.listed(weights, "top_level_model_weights")
    keys = sorted((k for k in file if re.fullmatch(r"optimizer[-_]\d{1,6}", k)), key=_number)
    if "optimizer_weights" in file:
        keys.insert(0, "optimizer")
    for key in keys:
        group = file if key == "optimizer" else reader.member(file, key)
        inner = "optimizer_weights" if "optimizer_weights" in group else ""
        stored.optimizers[key] = reader.listed(group, inner)
    if layers is None and stored.config is not None:
        raise FormatError(f"{name} has a model's config, and no weights. Use another copy of it.")
    if layers is None and not stored.optimizers:
        if not any(key in file for key in ("vars", "layers", "_layer_checkpoint_dependencies")):
            holds = printable(", ".join(itertools.islice(file, 8)) or "nothing")
            raise FormatError(
                f"{name} is HDF5, but neither Keras nor kerchive wrote it. It holds: {holds}."
            )
        reader.tree(file, tree := WeightTree(), set())
        stored.tree = tree
    return stored


def _number(key: str) -> int:
    return int(key[len("optimizer-") :])
