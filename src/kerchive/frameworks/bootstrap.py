"""Join fresh processes into one data-parallel cluster, by each framework's own means."""

import contextlib
import json
import os
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from kerchive import frameworks
from kerchive.errors import UsageError


@dataclass(frozen=True)
class JoinedCluster:
    """A worker's Keras and distribution strategy, once it has joined its cluster."""

    keras: Any
    # Models are made inside this.
    scope: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    strategy: Any = None

    def feed(self, source: Any, *, endless: bool) -> dict[str, Any]:
        """`fit`'s data and steps, for a Sequence that holds this worker's batches alone."""
        if self.strategy is None:
            return {"data": source, "steps": None}
        import tensorflow as tf

        def batches() -> Iterator[Any]:
            while True:
                yield from (source[index] for index in range(len(source)))
                if not endless:
                    return
                source.on_epoch_end()

        def spec(array: Any) -> Any:
            kind = tf.string if array.dtype == object else array.dtype
            return tf.TensorSpec((None, *array.shape[1:]), kind)

        # Given a Sequence, the strategy would split each worker's batches a second time.
        dataset = tf.data.Dataset.from_generator(
            batches, output_signature=tf.nest.map_structure(spec, source[0])
        )
        spread = self.strategy.distribute_datasets_from_function(lambda _: dataset.prefetch(2))
        return {"data": spread, "steps": len(source)}


def require_data_parallel(model: Any) -> None:
    """Raise unless this Keras averages the gradients of several workers in `fit`."""
    fw = frameworks.of(model)
    if (fw.name, fw.backend) == ("keras3", "tensorflow"):
        raise UsageError(
            "Keras 3 cannot fit on several TensorFlow workers. Use its JAX or PyTorch back "
            "end, tf_keras, or num_proc=1."
        )
    if fw.backend == "torch" and not hasattr(model, "ddp_model"):
        raise UsageError(
            "Before 3.16, Keras does not average the gradients of several PyTorch workers. "
            "Upgrade Keras, or use its JAX back end or num_proc=1."
        )


def join(framework: str, backend: str, addresses: list[str], rank: int, seed: int) -> JoinedCluster:
    """Join the workers at `addresses`. Call this before anything has used the back end."""
    size = len(addresses)
    if framework == "keras2":
        return _join_tensorflow(addresses, rank, seed)
    if size > 1 and backend == "jax":
        import jax

        options = {
            "coordinator_bind_address": addresses[0],
            "cluster_detection_method": "deactivate",
        }
        jax.distributed.initialize(addresses[0], size, rank, **options)
    elif size > 1:
        _join_torch(addresses[0], size, rank)
    import keras

    # JAX's workers are one program, with one seed. PyTorch copies the chief's weights to all.
    keras.utils.set_random_seed(seed + rank if backend == "torch" else seed)
    if size > 1 and backend == "jax":
        spread = keras.distribution
        spread.set_distribution(spread.DataParallel(auto_shard_dataset=False))
    return JoinedCluster(keras)


def _join_torch(address: str, size: int, rank: int) -> None:
    import torch

    host, _, port = address.rpartition(":")
    if socket.gethostbyname(host).startswith("127.") and os.path.exists("/sys/class/net/lo"):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # Left to itself, the store would listen on every interface.
    listener = socket.create_server((host, int(port))).detach() if rank == 0 else None
    store = torch.distributed.TCPStore(host, int(port), size, rank == 0, master_listen_fd=listener)
    library = "nccl" if torch.cuda.is_available() else "gloo"
    torch.distributed.init_process_group(library, store=store, rank=rank, world_size=size)


def _join_tensorflow(addresses: list[str], rank: int, seed: int) -> JoinedCluster:
    import tensorflow as tf

    strategy = None
    if len(addresses) > 1:
        task = {"type": "worker", "index": rank}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": task})
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
    keras = frameworks.named("keras2").objects.keras
    # Otherwise Dropout would draw from operations whose state no checkpoint can hold.
    keras.backend.experimental.enable_tf_random_generator()
    keras.utils.set_random_seed(seed)
    return (
        JoinedCluster(keras) if strategy is None else JoinedCluster(keras, strategy.scope, strategy)
    )
