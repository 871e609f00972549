"""Follow a pickle's opcodes to see what it describes. Nothing is imported, called or made."""

import io
import math
import pickletools
from typing import Any

from kerchive.legacy.readers.inert import Blob, Call, item_bytes
from kerchive.snapshot import limits
from kerchive.stores import Reader, download
from kerchive.stores.ranges import Slice

ZIP_SIGNATURE = b"PK\x03\x04"
_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
_MOST_OPCODES = 20_000_000
_HEAD_BYTES = 512
_BUFFER_BYTES = 1 << 20
# The opcodes of long runs of bytes, with the width of the length that comes first.
_BLOBS = {"BINBYTES": 4, "BINSTRING": 4, "BINBYTES8": 8, "BYTEARRAY8": 8}
_CONSTANTS = {"NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


class _Bounded(io.BufferedReader):
    """A stream that sets no memory aside for more bytes than it has."""

    def __init__(self, reader: Reader) -> None:
        super().__init__(download.as_stream(reader), min(_BUFFER_BYTES, reader.size + 1))  # type: ignore[arg-type]
        self._size = reader.size

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(min(size or 0, self._size))


class Machine:
    """Pickle's stack machine, with a `Call` in the place of each object."""

    def __init__(self, reader: Reader, name: str) -> None:
        self._reader, self._name, self._stream = reader, name, _Bounded(reader)
        self._opcodes_left = _MOST_OPCODES
        # A script that never closed its file may have written all but the last few opcodes.
        self._ends_with_archive = False
        # All that it has met: long runs of bytes, and the objects that were given a state.
        self.blobs: list[Blob] = []
        self.built: list[Call] = []

    def run_all(self) -> None:
        """Follow each pickle in the file, as a script may have dumped several into it."""
        self.run()
        while self._stream.peek(1)[:1] == b"\x80":
            self.run()

    def run(self) -> Any:
        """The value of the next pickle."""
        stack: list[Any] = []
        marks: list[int] = []
        memo: dict[int, Any] = {}
        while True:
            if self._ends_with_archive:
                return None
            opcode, argument = self._next()
            name, before = opcode.name, opcode.stack_before
            if name == "STOP":
                return stack.pop()
            if name == "MARK":
                marks.append(len(stack))
            elif name == "MEMOIZE" or name.endswith("PUT"):
                memo[len(memo) if argument is None else argument] = stack[-1]
            elif name.endswith("GET"):
                stack.append(memo[argument])
            elif name == "DUP":
                stack.append(stack[-1])
            else:
                start = len(stack) - len(before)
                if pickletools.markobject in before:
                    start = marks.pop() - before.index(pickletools.markobject)
                if start < 0:
                    raise ValueError("its stack runs empty")
                taken, stack[start:] = stack[start:], []
                if opcode.stack_after:
                    stack.append(self._result(name, argument, taken))

    def _next(self) -> tuple[pickletools.OpcodeInfo, Any]:
        self._opcodes_left -= 1
        if self._opcodes_left < 0:
            limits.refuse(self._name, "the pickle", f"has over {_MOST_OPCODES:,} opcodes")
        opcode = _OPCODES.get(self._stream.read(1))
        if opcode is None:
            raise ValueError("the pickle breaks off")
        if opcode.name in _BLOBS:
            size = int.from_bytes(self._stream.read(_BLOBS[opcode.name]), "little")
            return opcode, self._skip(size)
        return opcode, opcode.arg.reader(self._stream) if opcode.arg else None

    def _skip(self, size: int) -> Blob | bytes:
        """Pass over the next bytes, and return them if they are few."""
        start = self._stream.tell()
        if not 0 <= size <= self._reader.size - start:
            raise ValueError("the pickle breaks off")
        head = self._stream.read(min(size, _HEAD_BYTES))
        if size <= _HEAD_BYTES:
            return head
        is_last = self._stream.seek(start + size) == self._reader.size
        self._ends_with_archive = is_last and head.startswith(ZIP_SIGNATURE)
        self.blobs.append(Blob(Slice(self._reader, start, size), head))
        return self.blobs[-1]

    def _result(self, name: str, argument: Any, taken: list[Any]) -> Any:
        """What an opcode leaves on the stack, given its argument and what it took from there."""
        match name:
            case "EMPTY_LIST" | "LIST":
                return taken
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(taken)
            case "EMPTY_DICT" | "DICT":
                return _with_items({}, taken)
            case "APPEND" | "APPENDS" | "SETITEM" | "SETITEMS":
                return _with_items(taken[0], taken[1:])
            case "GLOBAL":
                return argument.replace(" ", ".")
            case "STACK_GLOBAL":
                return ".".join(part[:200] for part in taken)
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                return self._called(taken[0], taken[1])
            case "BUILD":
                return self._built(*taken)
            case "READONLY_BUFFER":
                return taken[0]
        return _CONSTANTS.get(name, argument)

    def _called(self, function: Any, args: Any) -> Any:
        if function == "_codecs.encode" and len(args[0]) > _HEAD_BYTES:
            # How protocols before 3 store bytes. One text may be named any number of times.
            self._opcodes_left -= len(args[0]) // 100
            self.blobs.append(Blob.of(args[0]))
            return self.blobs[-1]
        if function == "_codecs.encode":
            return args[0].encode("latin-1")
        return Call(function if isinstance(function, str) else "", args)

    def _built(self, obj: Any, state: Any) -> Any:
        if not isinstance(obj, Call):
            return obj
        obj.state = state
        self.built.append(obj)
        if obj.name.endswith("numpy_pickle.NumpyArrayWrapper"):
            self._skip_array(state)
        return obj

    def _skip_array(self, wrapper: dict[str, Any]) -> None:
        """joblib writes an array's bytes into the stream, between two opcodes."""
        width = item_bytes(wrapper["dtype"])
        if width is None:
            self.run()
            return
        if wrapper.get("numpy_array_alignment_bytes") is not None:
            self._stream.read(ord(self._stream.read(1)))
        self._skip(math.prod(map(int, wrapper["shape"][: limits.RANK])) * int(width))


def _with_items(container: Any, items: list[Any]) -> Any:
    if isinstance(container, list):
        container += items
    elif isinstance(container, dict):
        # Only texts are looked up, and to hash a nest of tuples can take any time.
        pairs = zip(items[::2], items[1::2], strict=True)
        container.update((key, value) for key, value in pairs if isinstance(key, str))
    return container
