"""Join two processes into a cluster, in each framework's own way."""

import contextlib
import json
import os
from unittest import mock

import flavours


def _join_jax(address, rank, process_id):
    """`rank` becomes `jax.process_index()`, which on TPUs need not be the process id."""
    import jax
    from jax._src.distributed import global_state

    options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
    jax.distributed.initialize(address, 2, process_id, **options)
    # CPUs take their number from the id as they start.
    with mock.patch.object(global_state, "process_id", rank):
        jax.devices()
    assert (jax.process_index(), global_state.process_id) == (rank, process_id)


def join(rank, ports, layout):
    """Returns what makes the scope to build models in."""
    addresses = [f"127.0.0.1:{port}" for port in ports]
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "TPU_SKIP_MDS_QUERY": "1"}
    flavour = flavours.current()
    if flavour in ("tensorflow", "tf_keras"):
        jobs, task = {"worker": addresses}, {"type": "worker", "index": rank}
        if layout == "chief":
            jobs = {"chief": addresses[:1], "worker": addresses[1:]}
            task = {"type": list(jobs)[rank], "index": 0}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": jobs, "task": task})
        import tensorflow as tf

        return tf.distribute.MultiWorkerMirroredStrategy().scope
    if flavour == "torch":
        import torch

        torch.distributed.init_process_group("gloo", f"tcp://{addresses[0]}", None, 2, rank)
    else:
        _join_jax(addresses[0], rank, 1 - rank if layout == "model" else rank)
    import keras

    keras.utils.set_random_seed(0)
    spread = keras.distribution
    if layout == "model":
        mesh = spread.DeviceMesh((1, 2), ["batch", "model"], spread.list_devices())
        layouts = spread.LayoutMap(mesh)
        layouts[".*wide/kernel"] = (None, "model")
        spread.set_distribution(spread.ModelParallel(layout_map=layouts, batch_dim_name="batch"))
    elif flavour == "jax":
        spread.set_distribution(spread.DataParallel())
    return contextlib.nullcontext
