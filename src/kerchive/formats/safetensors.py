"""The safetensors format: a JSON header, and then the bytes of each tensor."""

import json
import operator
import re
from collections.abc import Callable
from typing import Any

from kerchive.display import printable
from kerchive.errors import FormatError, UnsavableError
from kerchive.formats.base import Format, RawFile, reporting_damage
from kerchive.formats.blocks import Extents
from kerchive.formats.in_memory import InMemoryFile
from kerchive.formats.native.writer import bytes_of
from kerchive.snapshot import Snapshot, dtypes, limits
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
        with reporting_damage(file.name):
            return self._read(file)

    def payload(self, snapshot: Snapshot) -> upload.Payload:
        return _SafetensorsPayload(snapshot)

    def _read(self, file: RawFile) -> InMemoryFile:
        """Read the header. The tensors are read by range, when they are asked for."""
        start = 8 + int.from_bytes(file.head[:8], "little")
        limits.refuse(file.name, "the header", limits.excess_of_size(start - 8))
        text = memoryview(bytearray(min(start, file.reader.size) - 8))
        file.pages.read_at(8, text)
        header = limits.parse_json(text.tobytes(), file.name, "the header")
        extents = Extents(file.reader, file.name)
        links = json.loads((header.pop("__metadata__", None) or {}).get(_LINKS_KEY, "{}"))
        arrays, taken = {}, 0
        for path, info in header.items():
            if info["dtype"] not in _DTYPES:
                raise FormatError(
                    f"{file.name} has the type {printable(info['dtype'])}, which kerchive cannot "
                    "read. Use the safetensors library."
                )
            first, end = info["data_offsets"]
            taken += end - first
            shape = tuple(map(operator.index, info["shape"]))
            arrays[path] = extents.add(start + operator.index(first), _DTYPES[info["dtype"]], shape)
            if first < 0 or end - first != arrays[path].nbytes or start + taken > file.reader.size:
                raise ValueError(f"{path} does not have the bytes that it declares")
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
