"""Read any of the formats that Keras and its kin write."""

import contextlib
import dataclasses
import json
import math
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from typing import IO, Any

from kerchive.display import printable
from kerchive.errors import CorruptError, FormatError, KerchiveError
from kerchive.formats.detect import Kind
from kerchive.formats.keras import hdf5
from kerchive.formats.keras.stored import KerasContent, WeightTree
from kerchive.snapshot import buffers, dtypes, limits

# Opens a file in the same folder.
Sibling = Callable[[str], contextlib.AbstractContextManager[IO[bytes]]]

SAFETENSORS_TYPES = {
    **{f"{k[0].upper()}{n}": f"{k}{n}" for k in ("int", "uint") for n in (8, 16, 32, 64)},
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "BF16": "bfloat16",
    "BOOL": "bool",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "C64": "complex64",
}


@contextlib.contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
    except KerchiveError:
        raise
    except Exception as error:
        cause = printable(error.args[0] if error.args else type(error).__name__, 300)
        raise CorruptError(
            f"{name} is truncated or damaged: {cause}. Use another copy of the file."
        ) from error


def read(kind: Kind, stream: IO[bytes], name: str, sibling: Sibling) -> KerasContent:
    with _explaining(name):
        if kind == "hdf5":
            return hdf5.read(stream, name)
        if kind == "zip":
            return _archive(stream, name)
        return (
            _safetensors(stream, name) if kind == "safetensors" else _shards(stream, name, sibling)
        )


def _json(stream: IO[bytes], name: str, part: str) -> Any:
    return hdf5.parsed(stream.read(limits.JSON_BYTES + 1), name, part)


def _archive(stream: IO[bytes], name: str) -> KerasContent:
    with zipfile.ZipFile(stream) as archive:
        members = {info.filename.replace("\\", "/"): info for info in archive.infolist()}
        if not {"config.json", "model.weights.h5"} <= members.keys():
            kind = "PyTorch's" if any(m.endswith("data.pkl") for m in members) else "not a Keras"
            holds = printable(", ".join(list(members)[:8]))
            raise FormatError(f"{name} is a zip archive, but {kind} model. It holds: {holds}.")
        if any(i.compress_type not in (0, zipfile.ZIP_DEFLATED) for i in members.values()):
            raise FormatError(f"{name} is compressed in a way that Keras never uses.")
        # zipfile stops at the size that a member declares.
        if sum(i.file_size for i in members.values()) > limits.unpacked_bytes(stream.seek(0, 2)):
            limits.refuse(name, "the members", limits.UNPACKS_TOO_FAR)
        limits.refuse(name, "the config", limits.excess_of_size(members["config.json"].file_size))
        stored = unpacked(lambda member: archive.open(members[member]), list(members), name)
        return dataclasses.replace(stored, is_checked=True)


def unpacked(open_member: Sibling, members: list[str], name: str) -> KerasContent:
    """The parts of a `.keras` archive."""
    stored = KerasContent(name, tree=(tree := WeightTree()))
    with _explaining(name):
        if "metadata.json" in members:
            with open_member("metadata.json") as file:
                stored.keras = str(_json(file, name, "the metadata").get("keras_version", ""))
        with open_member("config.json") as file:
            stored.config = _json(file, name, "the config")
        stored.training = stored.config.get("compile_config")
        # Reading it to the end checks its checksum.
        with open_member("model.weights.h5") as file, tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy, 4 << 20)
            hdf5.read_tree(copy, name, tree)
        for member in members:
            if found := re.fullmatch(r"assets/(?:(.*)/)?([^/]+)", member):
                with open_member(member) as file:
                    tree.at(found[1] or "").assets[found[2]] = file.read()
    return stored


def _shards(stream: IO[bytes], name: str, sibling: Sibling) -> KerasContent:
    index = _json(stream, name, "the JSON")
    if "weight_map" not in index:
        is_config = "class_name" in index
        what = "a model's config, without weights" if is_config else "JSON, and not a model"
        raise FormatError(f"{name} is {what}.")
    listed = ([v] if isinstance(v, str) else v for v in index["weight_map"].values())
    tree = WeightTree()
    for shard in sorted({shard for shards in listed for shard in shards}):
        if re.search(r"[/\\]|^\.\.?$", shard):
            raise FormatError(f"{name} names the shard {printable(shard)}, outside its folder.")
        with sibling(shard) as file:
            hdf5.read_tree(file, f"{printable(shard)} of {name}", tree)
    return KerasContent(name, tree=tree)


def _safetensors(stream: IO[bytes], name: str) -> KerasContent:
    size = stream.seek(0, 2)
    stream.seek(0)
    start = 8 + int.from_bytes(stream.read(8), "little")
    limits.refuse(name, "the header", limits.excess_of_size(start - 8))
    header = hdf5.parsed(stream.read(start - 8), name, "the header")
    links = json.loads(header.pop("__metadata__", {}).get("kerchive.links", "{}"))
    flat, taken = {}, 0
    for path, info in header.items():
        dtype, (first, end) = dtypes.NUMERIC[SAFETENSORS_TYPES[info["dtype"]]], info["data_offsets"]
        taken += end - first
        if (
            end - first != math.prod(info["shape"]) * dtype.itemsize
            or start + max(end, taken) > size
        ):
            raise ValueError(f"{path} does not have the bytes that it declares")
        stream.seek(start + first)
        stream.readinto(raw := buffers.aligned(end - first))  # type: ignore[attr-defined]
        flat[path] = raw.view(dtype).reshape(info["shape"])
    return KerasContent(
        name, keras="3", flat=flat, links={str(k): str(v) for k, v in links.items()}
    )
