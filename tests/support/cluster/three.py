"""Three workers of PyTorch train a model in two phases, are stopped in each, and go on.

They are forks of one process, which prints each job's verdicts and the digest of its weights.
"""

import multiprocessing
import os
import signal
import sys
import uuid
import zlib

import numpy as np
import torch._dynamo
import torch.distributed

import kerchive
from zoo.base import keras, layers

WORKERS = 3


def work(rank, meeting, url, stop):
    torch.distributed.init_process_group("gloo", f"file://{meeting}", None, WORKERS, rank)
    keras.utils.set_random_seed(0)
    stack = [layers.Dense(300), layers.Dense(300), layers.Dense(1)]
    model = keras.Sequential([keras.Input((600,)), *stack])
    model.compile("adam", "mse")
    x = np.random.default_rng(rank).normal(size=(16, 600)).astype("float32")

    def maybe_stop(batch, logs):
        if int(model.optimizer.iterations) == stop:
            signal.raise_signal(signal.SIGTERM)

    checkpoint = kerchive.Checkpoint(url, verbose=False)
    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=maybe_stop), checkpoint]
    for _ in range(2):
        model.fit(
            x, x[:, :1], batch_size=4, epochs=2, verbose=0, callbacks=callbacks, shuffle=False
        )
    if rank == 0:
        digest = zlib.crc32(b"".join(weight.tobytes() for weight in model.get_weights()))
        print(digest, checkpoint.resumed and checkpoint.resumed.exact, flush=True)
    torch.distributed.barrier()


def job(url, stop=None):
    meeting, fork = f"{url}-{uuid.uuid4()}", multiprocessing.get_context("fork")
    workers = [fork.Process(target=work, args=(n, meeting, url, stop)) for n in range(WORKERS)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(200)
        worker.kill()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    job(f"{sys.argv[1]}/whole")
    for step in 2, 10, None:
        job(f"{sys.argv[1]}/stopped", step)
