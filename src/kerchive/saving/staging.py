"""Copy a snapshot's tensors, so that training can go on while they are written."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerchive import threads
from kerchive.snapshot import Snapshot, buffers, dtypes
from kerchive.snapshot.manifest import TensorInfo
from kerchive.snapshot.tensors import ArrayTensors

_HELPERS = min(4, os.cpu_count() or 1) - 1
# Below this size, a copy takes less time than handing it over.
_HAND_OVER_BYTES = 256 << 10
_PIECE_BYTES = 8 << 20
# Below this size, a copy takes less time than finding it a place.
_SMALL_BYTES = 16 << 10

# The memory of the last copy that was released. Fresh memory takes longer to write to.
_spare: list[NDArray[np.uint8]] = []


def copy(
    live: Snapshot, cleanup: contextlib.ExitStack, copied: dict[str, NDArray[Any]] | None = None
) -> Snapshot:
    """The snapshot with copies of its tensors, whose memory is reused after `cleanup`.

    `copied` has the copies that exist already. It is given the others, and emptied by `cleanup`.
    """
    arrays = {} if copied is None else copied
    cleanup.callback(arrays.clear)
    rest = {path: info for path, info in live.manifest.stored().items() if path not in arrays}
    memory = _take_memory(sum(buffers.padded(info.nbytes) for info in rest.values()))
    with contextlib.ExitStack() as copying:
        helpers = threads.Worker("kerchive-copy", _HELPERS)
        copying.callback(helpers.close)
        threads.switch_often(copying)
        arrays.update(_copies(live, rest, memory, helpers))
        helpers.wait()
    cleanup.callback(_release, memory)
    return live.with_tensors(ArrayTensors(arrays))


def _release(memory: NDArray[np.uint8]) -> None:
    _spare[:] = [memory]


def _take_memory(nbytes: int) -> NDArray[np.uint8]:
    # Popped in one step, so that no two saves get it.
    with contextlib.suppress(IndexError):
        memory = _spare.pop()
        if nbytes <= len(memory) <= 4 * nbytes + _PIECE_BYTES:
            return memory
        del memory
    # Room to grow costs nothing until it is used.
    return buffers.aligned(2 * nbytes)


def _copies(
    snapshot: Snapshot,
    infos: Mapping[str, TensorInfo],
    memory: NDArray[np.uint8],
    helpers: threads.Worker,
) -> Iterator[tuple[str, NDArray[Any]]]:
    """Each tensor's path, and its copy in `memory`, which is complete once `helpers` are done."""
    used = 0
    for path, info in infos.items():
        array = snapshot.tensor(path)
        if info.dtype == dtypes.STRING or array.nbytes != info.nbytes or info.nbytes < _SMALL_BYTES:
            yield path, array.copy()
            continue
        target = memory[used : used + info.nbytes]
        used += buffers.padded(info.nbytes)
        source = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        for start in range(0, info.nbytes, _PIECE_BYTES):
            piece = target[start : start + _PIECE_BYTES], source[start : start + _PIECE_BYTES]
            # Few may wait, since each may hold a device tensor's copy.
            if len(piece[0]) >= _HAND_OVER_BYTES and helpers.backlog() <= 2 * _HELPERS:
                helpers.submit(functools.partial(np.copyto, *piece))
            else:
                np.copyto(*piece)
        yield path, target.view(array.dtype).reshape(array.shape)
