"""What this process reads, writes and holds, by Linux's own counts."""

import contextlib
import ctypes
import gc
import re
import types
from pathlib import Path

MB = 1 << 20


def _number(file, name):
    return int(re.search(rf"^{name}:\s+(\d+)", Path("/proc/self", file).read_text(), re.M)[1])


@contextlib.contextmanager
def measured():
    """Yields what will hold the bytes that the block has `read` and `written`, and its `peak`.

    The peak is the most memory that the process has had, above what it had before.
    """
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    found = types.SimpleNamespace()
    held, read, written = _number("status", "VmRSS"), _number("io", "rchar"), _number("io", "wchar")
    yield found
    found.peak = 1024 * (_number("status", "VmHWM") - held)
    found.read, found.written = _number("io", "rchar") - read, _number("io", "wchar") - written
