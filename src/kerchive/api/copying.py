"""Copy a snapshot's tensors out of training's way, into memory that each save uses again."""

import dataclasses
import os
import queue
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerchive.snapshot import Snapshot, buffers, dtypes
from kerchive.snapshot.held import Held

_HELPERS = min(4, os.cpu_count() or 1) - 1
# Below this size, a copy takes less time than handing it over.
_HAND_OVER_BYTES = 256 << 10
_PIECE_BYTES = 8 << 20

_memory: NDArray[np.uint8] = np.empty(0, np.uint8)


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % buffers.ALIGNMENT


def _reserve(nbytes: int) -> NDArray[np.uint8]:
    global _memory
    if not nbytes <= len(_memory) <= 4 * nbytes + _PIECE_BYTES:
        _memory = np.empty(0, np.uint8)
        # Room to grow costs nothing until it is used.
        _memory = buffers.aligned(2 * nbytes)
    return _memory


def copied(snapshot: Snapshot) -> Snapshot:
    """The copy holds until the next call."""
    infos = snapshot.manifest.tensors
    memory = _reserve(sum(_padded(info.nbytes) for info in infos.values()))
    # Short, since each waiting piece may hold a device tensor's copy.
    pieces: queue.Queue[tuple[Any, Any] | None] = queue.Queue(2 * _HELPERS + 1)

    def help_out() -> None:
        while (piece := pieces.get()) is not None:
            np.copyto(*piece)
            del piece

    helpers = [threading.Thread(target=help_out, daemon=True) for _ in range(_HELPERS)]
    for helper in helpers:
        helper.start()
    arrays, used = {}, 0
    try:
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
                if helpers and len(piece[0]) >= _HAND_OVER_BYTES and not pieces.full():
                    pieces.put(piece)
                else:
                    np.copyto(*piece)
            arrays[path] = target.view(array.dtype).reshape(array.shape)
    finally:
        for _ in helpers:
            pieces.put(None)
        for helper in helpers:
            helper.join()
    return dataclasses.replace(snapshot, tensors=Held(arrays), is_private=True)
