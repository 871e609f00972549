"""Copy a snapshot's tensors, so that training can go on while they are written."""

import _thread
import contextlib
import os
import queue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerchive import threads
from kerchive.snapshot import Snapshot, buffers, dtypes
from kerchive.snapshot.tensors import ArrayTensors

_HELPERS = min(4, os.cpu_count() or 1) - 1
# Below this size, a copy takes less time than handing it over.
_HAND_OVER_BYTES = 256 << 10
_PIECE_BYTES = 8 << 20

# The memory of the last copy that was released. Fresh memory takes longer to write to.
_spare: list[NDArray[np.uint8]] = []


class StagedCopy:
    """A snapshot whose tensors are copies, which nothing changes until `release`."""

    def __init__(self, live: Snapshot) -> None:
        infos = live.manifest.stored()
        self._memory = _take_memory(sum(_padded(info.nbytes) for info in infos.values()))
        arrays = _copy_into(self._memory, live)
        self.snapshot = live.with_tensors(ArrayTensors(arrays))

    def release(self) -> None:
        """Let the next copy use this one's memory."""
        _spare[:] = [self._memory]


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % buffers.ALIGNMENT


def _take_memory(nbytes: int) -> NDArray[np.uint8]:
    # Popped in one step, so that no two saves get it.
    with contextlib.suppress(IndexError):
        memory = _spare.pop()
        if nbytes <= len(memory) <= 4 * nbytes + _PIECE_BYTES:
            return memory
        del memory
    # Room to grow costs nothing until it is used.
    return buffers.aligned(2 * nbytes)


def _copy_into(memory: NDArray[np.uint8], snapshot: Snapshot) -> dict[str, NDArray[Any]]:
    """Copy all tensors into `memory`, on several threads, and return the copies by path."""
    infos = snapshot.manifest.stored()
    # Unlike Queue and Thread.start, these hold no lock that an interruption could leave held.
    pieces: queue.SimpleQueue[tuple[Any, Any] | None] = queue.SimpleQueue()
    ended: queue.SimpleQueue[None] = queue.SimpleQueue()

    def help_out() -> None:
        while (piece := pieces.get()) is not None:
            np.copyto(*piece)
            del piece
        pieces.put(None)
        ended.put(None)

    arrays, used, helpers = {}, 0, 0
    try:
        for _ in range(_HELPERS):
            helpers += threads.try_start(_thread.start_new_thread, help_out, ())
        for path, info in infos.items():
            array = snapshot.tensor(path)
            if info.dtype == dtypes.STRING or array.nbytes != info.nbytes:
                arrays[path] = array.copy()
                continue
            target = arrays[path] = memory[used : used + info.nbytes]
            used += _padded(info.nbytes)
            source = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            for start in range(0, info.nbytes, _PIECE_BYTES):
                piece = target[start : start + _PIECE_BYTES], source[start : start + _PIECE_BYTES]
                # Few may wait, since each may hold a device tensor's copy.
                has_room = helpers > 0 and pieces.qsize() <= 2 * helpers
                if has_room and len(piece[0]) >= _HAND_OVER_BYTES:
                    pieces.put(piece)
                else:
                    np.copyto(*piece)
            arrays[path] = target.view(array.dtype).reshape(array.shape)
    finally:
        pieces.put(None)
    for _ in range(helpers):
        ended.get()
    return arrays
