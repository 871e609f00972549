"""Copy a snapshot's tensors out of training's way, into memory that each save uses again."""

import _thread
import dataclasses
import os
import queue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerchive.snapshot import Snapshot, buffers, dtypes
from kerchive.snapshot.tensors import InMemoryTensors

_HELPERS = min(4, os.cpu_count() or 1) - 1
# Below this size, a copy takes less time than handing it over.
_HAND_OVER_BYTES = 256 << 10
_PIECE_BYTES = 8 << 20

_memory: NDArray[np.uint8] = np.empty(0, np.uint8)


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % buffers.ALIGNMENT


def _take_memory(nbytes: int) -> NDArray[np.uint8]:
    global _memory
    memory, _memory = _memory, np.empty(0, np.uint8)
    if nbytes <= len(memory) <= 4 * nbytes + _PIECE_BYTES:
        return memory
    del memory
    # Room to grow costs nothing until it is used.
    return buffers.aligned(2 * nbytes)


def copied(snapshot: Snapshot) -> Snapshot:
    """The copy holds until the next call."""
    global _memory
    infos = snapshot.manifest.tensors
    memory = _take_memory(sum(_padded(info.nbytes) for info in infos.values()))
    # Unlike Queue and Thread.start, these hold no lock that an interruption could leave held.
    pieces: queue.SimpleQueue[tuple[Any, Any] | None] = queue.SimpleQueue()
    ended: queue.SimpleQueue[None] = queue.SimpleQueue()

    def help_out() -> None:
        while (piece := pieces.get()) is not None:
            np.copyto(*piece)
            del piece
        pieces.put(None)
        ended.put(None)

    arrays, used = {}, 0
    try:
        for _ in range(_HELPERS):
            _thread.start_new_thread(help_out, ())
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
                has_room = _HELPERS > 0 and pieces.qsize() <= 2 * _HELPERS
                if has_room and len(piece[0]) >= _HAND_OVER_BYTES:
                    pieces.put(piece)
                else:
                    np.copyto(*piece)
            arrays[path] = target.view(array.dtype).reshape(array.shape)
    finally:
        pieces.put(None)
    for _ in range(_HELPERS):
        ended.get()
    # Only now: after an interruption, a helper may still be writing to it.
    _memory = memory
    return dataclasses.replace(snapshot, tensors=InMemoryTensors(arrays), is_private=True)
