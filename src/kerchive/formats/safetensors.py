"""What can be sent to a store, beside a snapshot in our own format."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kerchive.display import printable
from kerchive.errors import UnsavableError
from kerchive.formats.keras.files import SAFETENSORS_TYPES
from kerchive.formats.native import ModelFile
from kerchive.formats.native.writer import bytes_of
from kerchive.snapshot import Snapshot, dtypes
from kerchive.stores import Writer

_CHUNK_BYTES = 4 << 20


class Copy:
    def __init__(self, path: Path) -> None:
        self._path, self.size = path, path.stat().st_size

    def write(self, sink: Writer, advance: Callable[[int], None]) -> None:
        with self._path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                sink.write(chunk)
                advance(len(chunk))


class Raw:
    def __init__(self, file: ModelFile) -> None:
        self._file, self.size = file, file.size

    def write(self, sink: Writer, advance: Callable[[int], None]) -> None:
        for start in range(0, self.size, _CHUNK_BYTES):
            chunk = self._file.raw(start, min(_CHUNK_BYTES, self.size - start))
            sink.write(memoryview(chunk))
            advance(len(chunk))


class Safetensors:
    """Streamed here, since the library wants every tensor in memory at once."""

    def __init__(self, snapshot: Snapshot, weights: set[str]) -> None:
        types = {ours: theirs for theirs, ours in SAFETENSORS_TYPES.items()}
        infos = {
            p: i
            for p, i in snapshot.manifest.tensors.items()
            if p in weights and i.dtype != dtypes.STRING
        }
        links = json.dumps(snapshot.manifest.state.links)
        header: dict[str, Any] = {"__metadata__": {"kerchive.links": links}}
        # The widest types first keeps each tensor aligned.
        self._paths = sorted(infos, key=lambda p: -dtypes.ITEM_BYTES[infos[p].dtype])
        self._snapshot, end = snapshot, 0
        for path in self._paths:
            if (info := infos[path]).dtype not in types:
                raise UnsavableError(f"safetensors has no {info.dtype} for {printable(path)}.")
            span = [end, end := end + info.nbytes]
            header[path] = {"dtype": types[info.dtype], "shape": info.shape, "data_offsets": span}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        self._head = len(text).to_bytes(8, "little") + text
        self.size = len(self._head) + end

    def write(self, sink: Writer, advance: Callable[[int], None]) -> None:
        sink.write(self._head)
        for path in self._paths:
            data = bytes_of(self._snapshot, path)
            for start in range(0, len(data), _CHUNK_BYTES):
                sink.write(chunk := data[start : start + _CHUNK_BYTES])
                advance(len(chunk))
