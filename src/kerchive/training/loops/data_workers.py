"""Keep a `fit` from hanging, or failing in mid-step, when the processes that load its data die.

A signal to the whole job ends them at once, while the trainer still has a step to finish and save.
"""

import contextlib
import multiprocessing.pool
import signal
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

from kerchive.errors import CheckpointWarning
from kerchive.frameworks.framework import Framework
from kerchive.training.loops.private_names import PrivateNames

_POLL_SECONDS = 0.1
_POOL_MODULES = {
    "keras2": "utils.data_utils",
    "keras3": "trainers.data_adapters.py_dataset_adapter",
}


class _WatchedPool:
    """A proxy for one of Keras's process pools, which would wait for ever for a dead worker."""

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._workers = list(pool._pool)
        self._is_abandoned = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pool, name)

    def apply_async(self, function: Callable[..., Any], arguments: Any) -> "_PendingBatch":
        pending = None if self._is_abandoned else self._pool.apply_async(function, arguments)
        return _PendingBatch(self, pending, lambda: function(*arguments))

    def is_broken(self) -> bool:
        """Whether a worker has died. The first time, this abandons the pool and warns."""
        if not self._is_abandoned and any(worker.exitcode for worker in self._workers):
            self.abandon()
            message = "A process that loads batches has died, so the trainer loads the rest itself."
            warnings.warn(message, CheckpointWarning, stacklevel=1)
        return self._is_abandoned

    def abandon(self) -> None:
        """End its processes. Its own `terminate` would wait for a lock that a dead one may hold."""
        self._is_abandoned = True
        self._pool._terminate.cancel()
        self._pool._worker_handler._state = multiprocessing.pool.TERMINATE
        for _ in range(2):
            # Twice, as the pool may be replacing a worker just now.
            for worker in list(self._pool._pool):
                worker.kill()
            self._pool._worker_handler.join(_POLL_SECONDS)


class _PendingBatch:
    """A batch that a pool is loading, or else that the caller loads."""

    def __init__(self, pool: _WatchedPool, pending: Any, load: Callable[[], Any]) -> None:
        self._pool, self._pending, self._load = pool, pending, load

    def get(self, timeout: float | None = None) -> Any:
        while self._pending is not None:
            self._pending.wait(_POLL_SECONDS)
            if self._pending.ready():
                return self._pending.get()
            if self._pool.is_broken():
                break
        return self._load()


class DataWorkers:
    """Watches the processes of a `fit`'s PyDatasets, Sequences and DataLoaders."""

    def __init__(self, fw: Framework, *, has_loader_workers: bool) -> None:
        self._pools: weakref.WeakSet[_WatchedPool] = weakref.WeakSet()
        # What PyTorch had to say of a DataLoader's worker that died.
        self.death: RuntimeError | None = None
        self._earlier_handler: Any = None
        self._patches = PrivateNames([])
        module = fw.objects.private(_POOL_MODULES[fw.name])
        if hasattr(module, "get_pool_class"):
            self._patches.patch(module, "get_pool_class", self._watching(module.get_pool_class))
        if has_loader_workers and threading.current_thread() is threading.main_thread():
            self._hold_deaths_back()

    def _watching(self, get_pool_class: Callable[[bool], Any]) -> Callable[[bool], Any]:
        """A replacement for Keras's `get_pool_class`, whose process pools are watched."""

        def new_pool(*arguments: Any, **options: Any) -> Any:
            pool = get_pool_class(True)(*arguments, **options)
            if isinstance(pool, multiprocessing.pool.ThreadPool | _WatchedPool):
                return pool
            self._pools.add(watched := _WatchedPool(pool))
            return watched

        return lambda has_processes: new_pool if has_processes else get_pool_class(False)

    def _hold_deaths_back(self) -> None:
        """Keep the error for a DataLoader's dead worker, which PyTorch would raise in mid-step.

        PyTorch raises again when a batch is wanted.
        """
        with contextlib.suppress(ImportError, AttributeError):
            from torch.utils.data._utils import signal_handling

            signal_handling._set_SIGCHLD_handler()
            if callable(earlier := signal.getsignal(signal.SIGCHLD)):
                self._earlier_handler = earlier
                signal.signal(signal.SIGCHLD, self._on_child)

    def _on_child(self, number: int, frame: FrameType | None) -> None:
        try:
            self._earlier_handler(number, frame)
        except RuntimeError as error:
            self.death = error

    def release(self) -> None:
        """Take back the patches and the signal handler."""
        self._patches.undo()
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and self._earlier_handler and signal.getsignal(signal.SIGCHLD) == self._on_child:
            signal.signal(signal.SIGCHLD, self._earlier_handler)

    def kill(self) -> None:
        """End the pools' processes, which would outlive a trainer that exits by a signal."""
        for pool in list(self._pools):
            pool.abandon()


def is_loading(frames: Iterable[FrameType]) -> bool:
    """Whether these frames are those of a loop that waits for a batch."""
    modules = [frame.f_globals.get("__name__", "") for frame in frames]
    is_in_data = any(".data_adapters" in m or m.startswith("torch.utils.data") for m in modules)
    return is_in_data and not any(module.endswith(".callback_list") for module in modules)
