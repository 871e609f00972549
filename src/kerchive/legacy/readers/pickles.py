"""The Keras model in a pickle or a joblib file, taken out without unpickling anything."""

import bz2
import contextlib
import functools
import gzip
import lzma
import re
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

from kerchive.errors import FormatError, NotFoundError
from kerchive.formats.base import ModelFile, RawFile, reporting_damage
from kerchive.formats.native import Native
from kerchive.legacy.readers import inert
from kerchive.legacy.readers.formats import KerasArchive, KerasWeights
from kerchive.legacy.readers.inert import Blob, Call
from kerchive.legacy.readers.opcodes import ZIP_SIGNATURE, Machine
from kerchive.legacy.readers.parts import Parts
from kerchive.legacy.readers.stock_needs import keras_names
from kerchive.legacy.readers.stored import KerasContent, NamedArray
from kerchive.legacy.readers.tensorflow import saved_model
from kerchive.snapshot import limits
from kerchive.stores import Reader, download
from kerchive.stores.local import FileReader
from kerchive.stores.ranges import Slice
from kerchive.stores.streams import HDF5_SIGNATURE

# A protocol's number, or how the two protocols that have none begin an object or a container.
PICKLE = re.compile(rb"\x80[\x02-\x05]|c[\w.]+\n\w+\n|\([dl]p\d|[}\]]q[\0\1]")
_CHUNK_BYTES = 1 << 20
_ZLIB = re.compile(rb"\x78[\x01\x5e\x9c\xda]")
_OPENERS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"]\0\0": lzma.open,
}


class _Content(Slice):
    """A model's bytes within a pickle. Closing it closes the pickle."""

    def __init__(self, blob: Blob, opened: contextlib.ExitStack) -> None:
        super().__init__(blob.reader, 0, blob.reader.size)
        self._opened = opened

    def close(self) -> None:
        self._opened.close()


def _inflated(stream: IO[bytes]) -> Iterator[bytes]:
    inflater = zlib.decompressobj()
    while not inflater.eof and (data := inflater.unconsumed_tail or stream.read(_CHUNK_BYTES)):
        yield inflater.decompress(data, _CHUNK_BYTES)
    yield inflater.flush()
    if not inflater.eof:
        raise ValueError("its compressed data breaks off")


def _unpacked(file: RawFile) -> Reader | None:
    """A temporary copy of a pickle that joblib has compressed. None if the file is no such."""
    stream = download.as_stream(file.reader)
    opener = next((o for mark, o in _OPENERS.items() if file.head.startswith(mark)), None)
    if opener is not None:
        chunks = iter(functools.partial(opener(stream).read, _CHUNK_BYTES), b"")
    elif _ZLIB.match(file.head):
        chunks = _inflated(stream)
    else:
        return None
    try:
        first = next(chunks, b"")
    except (OSError, EOFError, zlib.error, lzma.LZMAError):
        return None
    if not PICKLE.match(first):
        return None
    with tempfile.TemporaryFile() as copy:
        copy.write(first)
        for chunk in chunks:
            if copy.write(chunk) and copy.tell() > limits.unpacked_bytes(file.reader.size):
                limits.refuse(file.name, "the objects", limits.UNPACKS_TOO_FAR)
        file.reader.check_unchanged()
        return FileReader.of_temporary(copy, file.name)


def _is_tar(blob: Blob) -> bool:
    return blob.head[257:262] == b"ustar"


def _is_model(blob: Blob, name: str) -> bool:
    """Whether some bytes are a saved model. Keras 3 pickles an optimizer in the same way."""
    if not blob.head.startswith(ZIP_SIGNATURE):
        return _is_tar(blob) or blob.head.startswith(HDF5_SIGNATURE)
    with zipfile.ZipFile(download.as_stream(blob.reader)) as archive:
        if "config.json" not in archive.namelist():
            return False
        with archive.open("config.json") as member:
            entry = limits.parse_json(member.read(limits.JSON_BYTES + 1), name, "the config")
    return "layers" in entry["config"] or entry["class_name"] not in keras_names()


def _saved_model(reader: Reader, name: str) -> ModelFile:
    """The SavedModel in a tar archive, which is how Keras 2.6 to 2.10 pickle a model."""
    members: dict[str, Reader] = {}
    with tarfile.open(fileobj=download.as_stream(reader), mode="r:") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            # Some releases put the whole path of a temporary folder first.
            path = re.search(r"(variables/|assets/)?[^/]*$", member.name.replace("\\", "/"))
            members[path[0] if path else ""] = Slice(reader, member.offset_data, member.size)

    if not any(path.startswith("variables/") for path in members):
        raise FormatError(
            f"{name} has no weights: Keras 2.6 to 2.10 leave them out of a pickle on Windows. "
            "No reader can bring them back. Use a file that model.save() wrote."
        )

    def opener(path: str) -> Reader:
        if path not in members:
            raise NotFoundError(path)
        return members[path]

    parts = Parts(name, opener)
    parts.opened.callback(reader.close)
    return parts.as_file(None, lambda: saved_model.read(parts))


def _listed(group: dict[str, Any], name: str) -> list[NamedArray]:
    """The weights that a group lists, each of which is a pickle of its own."""
    names = [inert.bytes_of(key).decode() for key in group["weight_names"]]
    calls = (Machine(Blob.of(group[key]).reader, name).run() for key in names)
    return [NamedArray(key, inert.array_of(c, name)) for key, c in zip(names, calls, strict=True)]


def _classic(state: dict[str, Any], name: str) -> KerasContent:
    """A model of Keras 2.2 or 2.3, whose state is an HDF5 file's groups as dicts."""

    def parsed(key: str) -> Any:
        return limits.parse_json(inert.bytes_of(state[key]), name, key) if key in state else None

    keras, backend = (inert.bytes_of(state[key]).decode() for key in ("keras_version", "backend"))
    stored = KerasContent(name, keras, backend, parsed("model_config"), parsed("training_config"))
    weights = state["model_weights"]
    layers = (inert.bytes_of(layer).decode() for layer in weights["layer_names"])
    stored.groups = {layer: _listed(weights[layer], name) for layer in layers}
    if "weight_names" in state.get("optimizer_weights", ()):
        stored.optimizers["optimizer"] = _listed(state["optimizer_weights"], name)
    stored.kind = "pickled Keras model"
    return stored


def _only_model(reader: Reader, name: str) -> Blob | Call:
    machine = Machine(reader, name)
    machine.run_all()
    found: list[Blob | Call] = [blob for blob in machine.blobs if _is_model(blob, name)]
    found += (
        c
        for c in machine.built
        if isinstance(c.state, dict) and "model_weights" in c.state and "model_config" in c.state
    )
    if len(found) != 1:
        count = f"{len(found)} Keras models" if found else "no saved Keras model"
        raise FormatError(
            f"{name} is a pickle with {count} in it, and kerchive never runs a pickle. If you "
            "trust it, unpickle it where it was made, and save the model to a file of its own."
        )
    return found[0]


def open_file(file: RawFile) -> ModelFile | None:
    """The one model in a pickle, which now owns `file.reader`. None if the file is no pickle."""
    name = file.name
    with contextlib.ExitStack() as on_failure, reporting_damage(name):
        reader = file.reader if PICKLE.match(file.head) else _unpacked(file)
        if reader is None:
            return None
        opened = on_failure.enter_context(contextlib.ExitStack())
        opened.callback(file.reader.close)
        opened.callback(reader.close)
        model = _only_model(reader, name)
        found: ModelFile | None
        if isinstance(model, Call):
            content = _Content(Blob(reader, b""), opened)
            found = Parts(name, None).as_file(content, lambda: _classic(model.state, name))
        elif _is_tar(model):
            found = _saved_model(_Content(model, opened), name)
        else:
            inner = RawFile(name, _Content(model, opened))
            found = Native().open(inner) or KerasArchive().open(inner) or KerasWeights().open(inner)
        on_failure.pop_all()
        return found
