"""A TensorFlow.js layers model: a `model.json`, and the files of weights that it lists."""

import bisect
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerchive.errors import FormatError
from kerchive.formats.blocks import Extents
from kerchive.legacy.readers.parts import Parts
from kerchive.legacy.readers.stock_needs import dicts_in
from kerchive.legacy.readers.stored import KerasContent, NamedArray
from kerchive.snapshot import Tensors, buffers, dtypes
from kerchive.snapshot.manifest import TensorInfo
from kerchive.snapshot.regions import Region
from kerchive.snapshot.tensors import LazyArray
from kerchive.stores import Reader
from kerchive.stores.base import clipped

_CODES_AT_ONCE = 1 << 18


class _Joined:
    """The `Reader` of several files end to end. A weight may begin in one and end in the next."""

    def __init__(self, shards: list[Reader]) -> None:
        self._shards = shards
        self._starts = [0, *itertools.accumulate(shard.size for shard in shards)]
        self.size, self.read_policy = self._starts[-1], shards[0].read_policy
        # The shards that were read since they were last checked for a change.
        self._read: set[int] = set()

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> int:
        position, pending = offset, [buffer for buffer in buffers if len(buffer)]
        while pending and position < self.size:
            number = bisect.bisect_right(self._starts, position) - 1
            self._read.add(number)
            room = clipped(pending, self._starts[number + 1] - position)
            count = self._shards[number].read_into(position - self._starts[number], room)
            position += count
            if count < sum(map(len, room)):
                break
            rest = pending[len(room) - 1][len(room[-1]) :]
            pending = [rest, *pending[len(room) :]] if len(rest) else pending[len(room) :]
        return position - offset

    def check_unchanged(self) -> None:
        while self._read:
            self._shards[self._read.pop()].check_unchanged()

    def close(self) -> None:
        pass


class _Dequantised(Tensors):
    """Weights that are stored with fewer bits, at their own type."""

    def __init__(self, stored: Extents) -> None:
        self._stored = stored
        self._entries: dict[str, dict[str, Any]] = {}

    def add(self, array: LazyArray, entry: dict[str, Any]) -> LazyArray:
        self._entries[array.path], dtype = entry, entry["dtype"]
        info = TensorInfo(dtype, array.shape, array.size * dtypes.ITEM_BYTES[dtype])
        if array.dtype.kind != "f":
            entry["range"] = [float(entry["quantization"][key]) for key in ("scale", "min")]
        return LazyArray(self, array.path, info)

    def read_regions(self, wanted: Sequence[Region]) -> list[NDArray[Any]]:
        # Each is let go once it is converted.
        found = self._stored.read_regions(wanted)[::-1]
        return [self._restored(path, found.pop()) for path, _ in wanted]

    def _restored(self, path: str, array: NDArray[Any]) -> NDArray[Any]:
        entry = self._entries[path]
        dtype = dtypes.NUMERIC[entry["dtype"]]
        # A back end takes aligned memory without a copy.
        result = buffers.aligned(array.size * dtype.itemsize).view(dtype)
        codes = array.reshape(-1)
        if array.dtype.kind == "f":
            result[:] = codes
        else:
            scale, lowest = entry["range"]
            # A table of all codes gives the numbers of JavaScript's doubles, with little memory.
            values = np.arange(1 << 8 * array.itemsize) * scale + lowest
            values = (np.floor(values + 0.5) if dtype == "int32" else values).astype(dtype)
            for start in range(0, codes.size, _CODES_AT_ONCE):
                part = slice(start, start + _CODES_AT_ONCE)
                result[part] = values[codes[part]]
        return result.reshape(array.shape)

    @property
    def is_remote(self) -> bool:
        return self._stored.is_remote


def _weights(group: dict[str, Any], parts: Parts) -> Iterator[tuple[dict[str, Any], LazyArray]]:
    """The weights of one group of the manifest, each with its entry."""
    joined = _Joined([parts.open(path.removeprefix("./")) for path in group["paths"]])
    extents, offset = Extents(joined, parts.name), 0
    dequantised = _Dequantised(extents)
    for entry in group["weights"]:
        dtype = entry.get("quantization", entry)["dtype"]
        if "quantization" in entry and dtype not in ("uint8", "uint16", "float16"):
            raise ValueError(f"a weight is quantised to {dtype}")
        array = extents.add(offset, dtype, tuple(map(int, entry["shape"])))
        offset += math.prod(array.shape) * dtypes.ITEM_BYTES[dtype]
        yield entry, dequantised.add(array, entry) if "quantization" in entry else array
    if offset != joined.size:
        # As when git has changed what it took for line ends.
        raise ValueError(f"its weights take {offset:,} bytes, and their files have {joined.size:,}")


def _owners(config: dict[str, Any]) -> dict[str, set[str]]:
    """For the name of each layer at any depth, the model's own layers that it is or is in."""
    inner = config["config"]
    found: dict[str, set[str]] = {}
    for entry in inner if isinstance(inner, list) else inner.get("layers", ()):
        own = entry.get("name") or entry["config"]["name"]
        for part in dicts_in(entry):
            if "class_name" in part and isinstance(part.get("config"), dict):
                found.setdefault(str(part["config"].get("name")), set()).add(own)
        found[own] = {own}
    return found


def _owner(weight: str, owners: dict[str, set[str]]) -> str:
    """The layer that a weight's name points to. The name itself if it points to none."""
    steps = weight.split("/")[:-1]
    # A layer's name may have slashes, and TensorFlow 1 added a number to one that was taken.
    spans = itertools.combinations(range(len(steps[:8]) + 1), 2)
    names = ["/".join(steps[a:b]) for a, b in sorted(spans, key=lambda s: (s[0], -s[1]))]
    for name in (*names, *(re.sub(r"_\d+$", "", name) for name in names)):
        if len(owners.get(name, ())) == 1:
            return min(owners[name])
    return weight


def _with_its_layer(weight: str, config: dict[str, Any]) -> str:
    """A weight's name with its layer's before it, which Keras 2's Normalization leaves out."""
    if weight not in ("mean", "variance", "count"):
        return weight
    found = [entry for entry in dicts_in(config) if entry.get("class_name") == "Normalization"]
    adapted = [entry["config"] for entry in found if entry["config"].get("mean") is None]
    return f"{adapted[0]['name']}/{weight}" if len(adapted) == 1 else weight


def _drop_unset(config: dict[str, Any]) -> None:
    """TensorFlow.js itself writes null for an argument that was not given."""
    for entry in list(dicts_in(config)):
        if "class_name" in entry and isinstance(own := entry.get("config"), dict):
            for key in [key for key in own if own[key] is None and key != "merge_mode"]:
                del own[key]
            if entry["class_name"] == "Dropout":
                own.setdefault("rate", 0)


def read(found: dict[str, Any], parts: Parts) -> KerasContent:
    """The model that the parsed `model.json` describes."""
    topology = found["modelTopology"]
    config = topology.get("model_config", topology)
    if "class_name" not in config:
        raise FormatError(
            f"{parts.name} is a TensorFlow.js graph model, which has no Keras layers. Use the "
            "file that it was converted from."
        )
    keras = str(topology.get("keras_version") or "tfjs")
    if keras.startswith("tfjs"):
        _drop_unset(config)
    stored = KerasContent(parts.name, keras, "tensorflow", config, topology.get("training_config"))
    stored.kind = "TensorFlow.js layers model"
    if "weightsManifest" not in found:
        return stored
    owners = _owners(config)
    stored.groups = {min(names): [] for name, names in owners.items() if names == {name}}
    for group in found["weightsManifest"]:
        for entry, array in _weights(group, parts):
            if entry.get("group") == "optimizer":
                weights = stored.optimizers.setdefault("optimizer", [])
            else:
                owner = _owner(_with_its_layer(entry["name"], config), owners)
                weights = stored.groups.setdefault(owner, [])
            weights.append(NamedArray(entry["name"], array))
    return stored
