"""The safetensors format: a JSON header, and then the bytes of each tensor."""

import json
import math
import re
from collections.abc import Callable
from typing import IO, Any

from kerchive.display import printable
from kerchive.errors import FormatError, UnsavableError
from kerchive.formats.base import Format, RawFile
from kerchive.formats.in_memory import InMemoryFile
from kerchive.formats.native.writer import bytes_of
from kerchive.snapshot import Snapshot, buffers, dtypes, limits
from kerchive.stores import Writer, upload

# Our name for each of the format's types.
_DTYPES = {
    **{f"{k[0].upper()}{n}": f"{k}{n}" for k in ("int", "uint") for n in (8, 16, 32, 64)},
    "F16": "float16",
    "F32": "float32",
    "F64": "float64",
    "BF16": "bfloat16",
    "BOOL": "bool",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "C64": "complex64",
}
# The header's length in 8 bytes, and then its opening brace.
SIGNATURE = re.compile(rb"(?s).{4}\0{4}\{")
_LINKS_KEY = "kerchive.links"


class Safetensors(Format):
    """A model's weights, by their paths."""

    name = "safetensors"
    extension = ".safetensors"

    def open(self, file: RawFile) -> InMemoryFile | None:
        if not SIGNATURE.match(file.head):
            return None
        with file.stream() as stream:
            return self._read(stream, file)

    def payload(self, snapshot: Snapshot) -> upload.Payload:
        return _SafetensorsPayload(snapshot)

    def _read(self, stream: IO[bytes], file: RawFile) -> InMemoryFile:
        start = 8 + int.from_bytes(stream.read(8), "little")
        limits.refuse(file.name, "the header", limits.excess_of_size(start - 8))
        header = limits.parse_json(stream.read(start - 8), file.name, "the header")
        links = json.loads((header.pop("__metadata__", None) or {}).get(_LINKS_KEY, "{}"))
        arrays, taken = {}, 0
        for path, info in header.items():
            if info["dtype"] not in _DTYPES:
                raise FormatError(
                    f"{file.name} has the type {printable(info['dtype'])}, which kerchive cannot "
                    "read. Use the safetensors library."
                )
            dtype = dtypes.NUMERIC[_DTYPES[info["dtype"]]]
            first, end = info["data_offsets"]
            taken += end - first
            fits_shape = end - first == math.prod(info["shape"]) * dtype.itemsize
            if not fits_shape or start + max(end, taken) > file.reader.size:
                raise ValueError(f"{path} does not have the bytes that it declares")
            raw = buffers.aligned(end - first)
            stream.seek(start + first)
            stream.readinto(raw)  # type: ignore[attr-defined]
            arrays[path] = raw.view(dtype).reshape(info["shape"])
        links = {str(path): str(target) for path, target in links.items()}
        return InMemoryFile(file.name, file.reader, self.name, arrays, links=links)


class _SafetensorsPayload:
    """Streams a snapshot's tensors one by one. The format's library wants them all in memory."""

    def __init__(self, snapshot: Snapshot) -> None:
        types = {ours: theirs for theirs, ours in _DTYPES.items()}
        infos = snapshot.manifest.tensors
        links = json.dumps(snapshot.manifest.state.links)
        header: dict[str, Any] = {"__metadata__": {_LINKS_KEY: links}}
        self._snapshot = snapshot
        # The widest types first keeps each tensor aligned.
        self._paths = sorted(infos, key=lambda path: -dtypes.ITEM_BYTES[infos[path].dtype])
        end = 0
        for path in self._paths:
            info = infos[path]
            if info.dtype not in types:
                raise UnsavableError(f"safetensors has no {info.dtype} for {printable(path)}.")
            span = [end, end + info.nbytes]
            header[path] = {"dtype": types[info.dtype], "shape": info.shape, "data_offsets": span}
            end += info.nbytes
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        self._head = len(text).to_bytes(8, "little") + text
        self.size = len(self._head) + end

    def write(self, sink: Writer, advance: Callable[[int], None]) -> None:
        sink.write(self._head)
        for path in self._paths:
            upload.write_in_chunks(bytes_of(self._snapshot, path), sink, advance)
