"""Read Keras's HDF5 layouts, taking nothing from outside the file."""

import itertools
import re
from typing import IO, Any

import h5py
import numpy as np
from numpy.typing import NDArray

from kerchive.display import printable
from kerchive.errors import FormatError
from kerchive.formats.keras.stored import KerasContent, NamedArray, WeightTree
from kerchive.snapshot import buffers, dtypes, limits

_FILTERS = (h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32)
# The most that deflate can make of one byte.
_EXPANSION = 1032
_DEEPEST = 200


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

    def __init__(self, name: str, file: Any) -> None:
        self._name = name
        self._tensors, self._room = 0, limits.unpacked_bytes(file.id.get_filesize())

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

    def array(self, dataset: Any) -> NDArray[Any]:
        options = dataset.id.get_create_plist()
        filters = {options.get_filter(n)[0] for n in range(options.get_nfilters())}
        if options.get_external_count() or dataset.is_virtual:
            raise self._refusal(dataset.name, "stored in another file")
        if not filters <= {*_FILTERS, h5py.h5z.FILTER_LZF}:
            raise self._refusal(dataset.name, "stored through an unknown filter")
        stored = min(dataset.id.get_storage_size(), dataset.file.id.get_filesize())
        if dataset.nbytes > stored * (_EXPANSION if filters else 1) + (1 << 16):
            raise self._refusal(dataset.name, "larger than the bytes that it has")
        self._room -= dataset.nbytes
        if self._room < 0:
            limits.refuse(self._name, "the weights", limits.UNPACKS_TOO_FAR)
        if dataset.dtype.kind in "OS":
            return dtypes.strings([bytes(item) for item in np.ravel(dataset[()])], dataset.shape)
        dtype = dataset.dtype.newbyteorder("=")
        array: NDArray[Any] = buffers.aligned(dataset.nbytes).view(dtype).reshape(dataset.shape)
        if array.size:
            dataset.read_direct(array)
        if array.dtype.kind == "V" and array.itemsize == 2:
            return array.view(dtypes.NUMERIC["bfloat16"])
        if array.dtype.name not in dtypes.NUMERIC:
            raise self._refusal(dataset.name, f"of type {array.dtype}")
        return array

    def listed(self, group: Any) -> list[NamedArray]:
        names = _attribute(group, "weight_names")
        if names is None:
            # The first releases only counted.
            names = [f"param_{n}" for n in range(min(group.attrs.get("nb_params", 0), len(group)))]
        self.expect(len(names))
        return [NamedArray(name, self.array(self.member(group, name))) for name in names]

    def tree(self, group: Any, into: WeightTree, seen: set[Any], depth: int = 0) -> None:
        if group.id in seen or depth > _DEEPEST:
            raise self._refusal(group.name, "a group that is reached twice, or nested too deeply")
        seen.add(group.id)
        for name in group:
            member = self.member(group, name)
            if isinstance(member, h5py.Dataset):
                raise self._refusal(member.name, "a dataset outside a group named vars")
            if name == "vars":
                self.expect(len(member))
                into.variables |= {key: self.array(self.member(member, key)) for key in member}
            else:
                self.tree(member, into.at(name), seen, depth + 1)


def read_tree(stream: IO[bytes], name: str, into: WeightTree) -> None:
    """Add the weights in a `.weights.h5` file to a tree."""
    with h5py.File(stream, "r") as file:
        _CheckedReader(name, file).tree(file, into, set())


def read(stream: IO[bytes], name: str) -> KerasContent:
    """The content of any HDF5 file that Keras writes."""
    with h5py.File(stream, "r") as file:
        reader, stored = _CheckedReader(name, file), KerasContent(name)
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
            stored.groups = {n: reader.listed(reader.member(weights, n)) for n in layers}
            if "top_level_model_weights" in weights:
                stored.own = reader.listed(reader.member(weights, "top_level_model_weights"))
        keys = sorted((k for k in file if re.fullmatch(r"optimizer[-_]\d{1,6}", k)), key=_number)
        if "optimizer_weights" in file:
            keys.insert(0, "optimizer")
        for key in keys:
            group = file if key == "optimizer" else reader.member(file, key)
            if "optimizer_weights" in group:
                group = reader.member(group, "optimizer_weights")
            stored.optimizers[key] = reader.listed(group)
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
