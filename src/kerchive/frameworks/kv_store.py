"""The key-value store that each framework runs for its workers, found without importing any."""

import base64
import sys
import time
from abc import ABC, abstractmethod
from typing import Any


class KeyValueStore(ABC):
    """A store that all workers share. Unlike a collective, it times out, and suits any thread."""

    rank: int
    size: int

    def __init__(self, client: Any) -> None:
        self.client = client

    @property
    def is_host(self) -> bool:
        """Whether the store may run in this process, and so end with it."""
        return self.rank == 0

    @abstractmethod
    def put(self, key: str, value: bytes) -> None:
        """Set a key, for every worker to see."""

    @abstractmethod
    def get(self, key: str) -> bytes | None:
        """A key's value, or None if it is not there after a short wait."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Remove a key."""

    def put_if_absent(self, key: str, value: bytes) -> bytes:
        """Set a key unless another worker was first, and return the value that it then has."""
        while True:
            try:
                self.put(key, value)
            except Exception as error:
                if "already exists" not in str(error):
                    raise
                # It may have been deleted since.
                if (first := self.get(key)) is not None:
                    return first
            else:
                return value

    def collectives(self) -> int:
        """How many collectives, sends and receives this worker has run. 0 if none are counted."""
        return 0


class _JaxStore(KeyValueStore):
    """The store of JAX's coordination service."""

    def __init__(self, state: Any) -> None:
        super().__init__(state.client)
        self._process_id = state.process_id
        self.rank, self.size = state.process_id, state.num_processes
        # On TPUs, JAX numbers the processes by their devices, and scripts go by that number.
        if _may_ask_jax() and sys.modules["jax"].process_count() == self.size:
            self.rank = sys.modules["jax"].process_index()

    @property
    def is_host(self) -> bool:
        return bool(self._process_id == 0)

    def put(self, key: str, value: bytes) -> None:
        self.client.key_value_set_bytes(key, value)

    def get(self, key: str) -> bytes | None:
        try:
            return bytes(self.client.blocking_key_value_get_bytes(key, 500))
        except Exception as error:
            if "DEADLINE_EXCEEDED" in str(error):
                return None
            raise

    def delete(self, key: str) -> None:
        self.client.key_value_delete(key)


class _TorchStore(KeyValueStore):
    """The store of PyTorch's default process group."""

    def __init__(self, distributed: Any) -> None:
        super().__init__(distributed.distributed_c10d._get_default_store())
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self._group = distributed.group.WORLD

    def put(self, key: str, value: bytes) -> None:
        self.client.set(key, value)

    def get(self, key: str) -> bytes | None:
        # Its own wait would lock other threads out of the connection.
        for doubling in range(9):
            if self.client.check([key]):
                return bytes(self.client.get(key))
            time.sleep(1e-4 * 2**doubling)
        return None

    def delete(self, key: str) -> None:
        self.client.delete_key(key)

    def put_if_absent(self, key: str, value: bytes) -> bytes:
        return bytes(self.client.compare_set(key, b"", value))

    def collectives(self) -> int:
        try:
            return int(self._group._get_sequence_number_for_group())
        except (AttributeError, RuntimeError):
            # Only gloo, NCCL and their like count.
            return 0


class _TensorFlowStore(KeyValueStore):
    """The store of TensorFlow's coordination service, which holds only text."""

    def __init__(self, context: Any) -> None:
        super().__init__(context)
        server = context._collective_ops_server_def
        tasks = sorted(
            (job.name != "chief", index)
            for job in server.cluster.job
            if job.name in ("chief", "worker")
            for index in job.tasks
        )
        is_worker = server.job_name in ("chief", "worker")
        self.rank = tasks.index((server.job_name != "chief", server.task_index)) if is_worker else 0
        self.size = len(tasks) if is_worker else 1

    def put(self, key: str, value: bytes) -> None:
        self.client.set_config_key_value(key, base64.b64encode(value).decode())

    def get(self, key: str) -> bytes | None:
        try:
            return base64.b64decode(self.client.get_config_key_value(key, 500))
        except sys.modules["tensorflow"].errors.DeadlineExceededError:
            return None

    def delete(self, key: str) -> None:
        self.client.delete_config_key_value(key)


def _may_ask_jax() -> bool:
    """Asking starts JAX, which would take the memory of another back end's devices."""
    keras = sys.modules.get("keras")
    return keras is None or keras.backend.backend() == "jax"


def jax_processes() -> int:
    """How many processes share the devices that Keras computes on, if its back end is JAX."""
    is_jax = sys.modules.get("keras") is not None and _may_ask_jax()
    return int(sys.modules["jax"].process_count()) if is_jax else 1


def detect() -> KeyValueStore | None:
    """The store of the cluster that this process has joined, if it has other members."""
    stores: list[KeyValueStore] = []
    state = sys.modules["jax._src.distributed"].global_state if sys.modules.get("jax") else None
    if state is not None and state.client is not None:
        stores.append(_JaxStore(state))
    torch = sys.modules.get("torch.distributed")
    if torch is not None and torch.is_available() and torch.is_initialized():
        stores.append(_TorchStore(torch))
    eager = sys.modules.get("tensorflow.python.eager.context")
    context = None if eager is None else eager.context_safe()
    if context and context._collective_ops_server_def is not None:
        stores.append(_TensorFlowStore(context))
    return next((store for store in stores if store.size > 1), None)
