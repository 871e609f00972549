"""Two JAX workers on this machine train one model, and make the same calls to save it."""

import os
import socket
import subprocess
import sys
import tempfile


def work(address, rank, folder):
    os.environ |= {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu"}
    import jax

    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    import keras
    import numpy as np

    import kerchive

    keras.utils.set_random_seed(0)
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    x = np.random.normal(size=(256, 4)).astype("float32")
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")

    # No `if rank == 0`, and no dummy path.
    checkpoint = kerchive.Checkpoint(f"{folder}/run", every_steps=4)
    model.fit(
        kerchive.Batches(x, x.sum(1), batch_size=16), epochs=3, verbose=0, callbacks=[checkpoint]
    )
    report = kerchive.save(model, f"{folder}/model.h5")
    print(f"Worker {rank}: {report} The run has steps {checkpoint.run.steps()}.")


def main(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    workers = [subprocess.Popen([sys.executable, __file__, address, rank, folder]) for rank in "01"]
    sys.exit(max(abs(worker.wait()) for worker in workers))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        work(sys.argv[1], int(sys.argv[2]), sys.argv[3])
    else:
        with tempfile.TemporaryDirectory() as name:
            main(name)
