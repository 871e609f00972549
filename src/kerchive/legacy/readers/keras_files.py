"""Read Keras's own files: the `.keras` archive, zipped or not, and its HDF5 files."""

import contextlib
import re
import zipfile
from collections.abc import Callable, Collection
from typing import IO, Any

from kerchive.display import printable
from kerchive.errors import FormatError
from kerchive.formats import safetensors
from kerchive.formats.base import RawFile
from kerchive.legacy.readers import hdf5, tfjs
from kerchive.legacy.readers.file import KerasFile
from kerchive.legacy.readers.parts import Parts
from kerchive.legacy.readers.stored import KerasContent, WeightTree
from kerchive.legacy.readers.zip_member import ZipMember
from kerchive.snapshot import limits
from kerchive.stores import Address, Reader, download
from kerchive.stores.streams import HDF5_SIGNATURE

_WEIGHTS, _ASSETS = "model.weights.h5", "assets"
# What Keras 2.11 called the weights.
_VARIABLES = "variables.h5"
_ARCHIVE_MEMBERS = {"config.json", _WEIGHTS}
# Many an architecture was written as `json.dump(model.to_json())`, and so is one long string.
_JSON = re.compile(rb'(\xef\xbb\xbf)?\s*"?\{')
_YAML = re.compile(
    rb"(\xef\xbb\xbf)?(\s|#.*\n|---)*[\"']?(backend|class_name|config|keras_version):[\s\\]"
)
_OpenMember = Callable[[str], contextlib.AbstractContextManager[IO[bytes]]]


def open_zip(file: RawFile) -> KerasFile | None:
    """A `.keras` archive. None if the file is no zip archive."""
    if not file.head.startswith(b"PK\x03\x04"):
        return None
    parts = Parts(file.name, None)
    return parts.as_file(file.reader, lambda: _read_zip(file, parts.opened))


def open_plain(file: RawFile) -> KerasFile | None:
    """An HDF5, JSON or YAML file. None for any other."""
    parts = Parts.beside(file)
    if _is_hdf5(file):
        return parts.as_file(file.reader, lambda: hdf5.read(file.reader, file.name))
    # safetensors begins with a length of 8 bytes, whose first may be a brace by chance.
    if _JSON.match(file.head) and file.head[4:8] != bytes(4):
        return parts.as_file(file.reader, lambda: _read_json(file, parts))
    if _YAML.match(file.head):
        return parts.as_file(file.reader, lambda: _read_yaml(file))
    return None


def _is_hdf5(file: RawFile) -> bool:
    """Whether HDF5 begins at the start, or after a user's block of 512, 1,024, 2,048... bytes."""
    # A remote safetensors file should not pay a request for each place.
    end = file.reader.size if not safetensors.SIGNATURE.match(file.head) else len(file.head)
    found = memoryview(bytearray(len(HDF5_SIGNATURE)))
    places = (0, *(1 << power for power in range(9, end.bit_length())))
    return any(file.pages.read_at(at, found) == 8 and found == HDF5_SIGNATURE for at in places)


def open_folder(folder: Address, names: Collection[str]) -> KerasFile | None:
    """A `.keras` archive that is not zipped. None if a folder with these files is not one."""
    if not _ARCHIVE_MEMBERS.issubset(names):
        return None

    parts = Parts.in_folder(folder.name, folder.child)

    def read() -> KerasContent:
        members = [*names, *_paths_under(folder.child(_ASSETS), _ASSETS)]
        weights = parts.open(_WEIGHTS)
        return _read_members(
            lambda n: download.as_stream(parts.open(n)), weights, members, folder.name
        )

    return parts.as_file(None, read)


def _paths_under(folder: Address, path: str) -> list[str]:
    """The paths of the files in a folder and below it, which start with `path`."""
    found = [f"{path}/{name}" for name in folder.names()]
    for name in folder.folders():
        found += _paths_under(folder.child(name), f"{path}/{name}")
    return found


def _json(stream: IO[bytes], name: str, part: str) -> Any:
    return limits.parse_json(stream.read(limits.JSON_BYTES + 1), name, part)


def _read_zip(file: RawFile, opened: contextlib.ExitStack) -> KerasContent:
    name, stream = file.name, download.as_stream(file.reader)
    with zipfile.ZipFile(stream) as archive:
        members = {info.filename.replace("\\", "/"): info for info in archive.infolist()}
        if _VARIABLES in members:
            members.setdefault(_WEIGHTS, members.pop(_VARIABLES))
        if not _ARCHIVE_MEMBERS.issubset(members):
            kind = "PyTorch's" if any(m.endswith("data.pkl") for m in members) else "not a Keras"
            holds = printable(", ".join(list(members)[:8]))
            raise FormatError(f"{name} is a zip archive, but {kind} model. It holds: {holds}.")
        if any(i.compress_type not in (0, zipfile.ZIP_DEFLATED) for i in members.values()):
            raise FormatError(f"{name} is compressed in a way that Keras never uses.")
        # zipfile stops at the size that a member declares.
        if sum(i.file_size for i in members.values()) > limits.unpacked_bytes(stream.seek(0, 2)):
            limits.refuse(name, "the members", limits.UNPACKS_TOO_FAR)
        limits.refuse(name, "the config", limits.excess_of_size(members["config.json"].file_size))
        for part in ("config.json", "metadata.json"):
            if part in members and members[part].file_size <= limits.JSON_BYTES:
                text = archive.read(members[part])
                limits.refuse(name, part, limits.excess_of_values(text, stream.seek(0, 2)))
        weights = opened.enter_context(contextlib.closing(ZipMember(file, members[_WEIGHTS])))
        stored = _read_members(lambda n: archive.open(members[n]), weights, members, name)
    stored.check = weights.check
    return stored


def _read_members(
    open_member: _OpenMember, weights: Reader, members: Collection[str], name: str
) -> KerasContent:
    tree = WeightTree()
    stored = KerasContent(name, tree=tree)
    if "metadata.json" in members:
        with open_member("metadata.json") as file:
            stored.keras = str(_json(file, name, "the metadata").get("keras_version", ""))
    with open_member("config.json") as file:
        stored.config = _json(file, name, "the config")
    stored.training = stored.config.get("compile_config")
    hdf5.read_tree(weights, name, tree)
    for member in members:
        if found := re.fullmatch(r"assets/(?:(.*)/)?([^/]+)", member):
            with open_member(member) as file:
                tree.at(found[1] or "").assets[found[2]] = file.read()
    return stored


def _read_json(file: RawFile, parts: Parts) -> KerasContent:
    """A model's architecture, a TensorFlow.js model, or the weights in an index's shards."""
    found = _json(download.as_stream(file.reader), file.name, "the JSON")
    if isinstance(found, str):
        found = limits.parse_json(found.encode(errors="replace"), file.name, "the JSON")
    if "weight_map" in found:
        return _read_shards(found, parts)
    if "modelTopology" in found:
        return tfjs.read(found, parts)
    return _architecture(found, file.name, "JSON")


def _read_yaml(file: RawFile) -> KerasContent:
    # Only now, so that a command starts quickly.
    from kerchive.legacy.readers import yaml_config

    text = download.as_stream(file.reader).read(yaml_config.MOST_BYTES + 1)
    stored = _architecture(yaml_config.parse(text, file.name), file.name, "YAML")
    stored.kind = "Keras architecture YAML"
    return stored


def _architecture(found: dict[str, Any], name: str, language: str) -> KerasContent:
    if "class_name" not in found:
        raise FormatError(f"{name} is {language}, and not a model.")
    if "config" not in found:
        raise FormatError(f"{name} names a model's class, without weights or a config.")
    keras, backend = (str(found.get(key) or "") for key in ("keras_version", "backend"))
    return KerasContent(name, keras, backend, found, found.get("compile_config"))


def _read_shards(index: dict[str, Any], parts: Parts) -> KerasContent:
    listed = ([v] if isinstance(v, str) else v for v in index["weight_map"].values())
    tree = WeightTree()
    for shard in sorted({shard for shards in listed for shard in shards}):
        hdf5.read_tree(parts.open(shard), f"{printable(shard)} of {parts.name}", tree)
    return KerasContent(parts.name, tree=tree)
