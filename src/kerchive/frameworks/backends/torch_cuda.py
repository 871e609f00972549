"""PyTorch's copies from a GPU into pinned memory, which run while the host does other work."""

import contextlib
import functools
import mmap
import os
import weakref
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kerchive import threads
from kerchive.snapshot import buffers, dtypes
from kerchive.snapshot.pool import Pool

# cudaHostRegisterPortable: the memory counts as pinned for every GPU.
_PORTABLE = 1
_TOUCHING_THREADS = min(8, os.cpu_count() or 1)


def _touch(memory: NDArray[np.uint8]) -> None:
    """Have the system provide the pages. Pinning would ask for them on one thread."""
    with contextlib.closing(threads.Worker("kerchive-touch", _TOUCHING_THREADS)) as helpers:
        for part in np.array_split(memory, _TOUCHING_THREADS):
            helpers.submit(functools.partial(np.copyto, part[:: mmap.PAGESIZE], 0))
        helpers.wait()


def _pinned(nbytes: int) -> NDArray[np.uint8]:
    """New memory, pinned if the system allows. PyTorch's own would be rounded to a power of two."""
    mapping = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    # Huge pages are pinned sooner. A fork, as for a DataLoader, would copy all that is pinned.
    for advice in "MADV_HUGEPAGE", "MADV_DONTFORK":
        with contextlib.suppress(AttributeError, OSError):
            mapping.madvise(getattr(mmap, advice))
    _touch(memory := np.frombuffer(mapping, np.uint8))
    runtime, address = torch.cuda.cudart(), memory.ctypes.data
    if int(runtime.cudaHostRegister(address, nbytes, _PORTABLE)) == 0:
        weakref.finalize(memory, runtime.cudaHostUnregister, address).atexit = False
    else:
        # CUDA keeps the error for the next kernel, which must not be one of the user's.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device="cuda")
    return memory


POOL = Pool(_pinned)


class Fetch:
    """Copies that have begun, each behind the work on its device's current stream."""

    def __init__(self, tensors: list[Any]) -> None:
        self._streams = [torch.cuda.current_stream(d) for d in {t.device for t in tensors}]
        self._memory = POOL.take(sum(buffers.padded(tensor.nbytes) for tensor in tensors))
        self._arrays: list[NDArray[Any]] = []
        start = 0
        for tensor in tensors:
            raw = self._memory[start : start + tensor.nbytes]
            start += buffers.padded(tensor.nbytes)
            target = torch.from_numpy(raw).view(tensor.dtype).view(tensor.shape)
            target.copy_(tensor, non_blocking=True)
            dtype = dtypes.NUMERIC[str(tensor.dtype).removeprefix("torch.")]
            self._arrays.append(raw.view(dtype).reshape(tensor.shape))

    def __call__(self) -> list[NDArray[Any]]:
        """The values, once they have arrived."""
        while self._streams:
            self._streams[-1].synchronize()
            self._streams.pop()
        return self._arrays

    def __del__(self) -> None:
        # The memory must not go back to the pool while a GPU still writes to it.
        for stream in getattr(self, "_streams", ()):
            stream.synchronize()
