"""Time 10 GB of state on a GPU, beside plain copies, Orbax and torch.distributed.checkpoint.

Each back end runs in a process of its own. One that finds no GPU is skipped.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import xxhash
from timing import ratio, spread, timed, wait_for
from workloads import import_keras, state_of, transformer

import kerchive

TO_HOST, TO_DEVICE = "One pinned copy to the host", "One pinned copy to the device"
READERS, BLOCK_BYTES = 8, 4 << 20


class OnJax:
    """JAX's plain copies, and Orbax."""

    peer = "Orbax"

    @staticmethod
    def card():
        import jax

        return jax.default_backend() == "gpu" and jax.devices()[0].device_kind

    def __init__(self, variables):
        import jax
        import orbax.checkpoint

        self.jax, self.checkpointer = jax, orbax.checkpoint.StandardCheckpointer()
        self.variables, self.device = variables, variables[0].value.sharding
        self.pinned = None

    def tree(self):
        return {str(number): variable.value for number, variable in enumerate(self.variables)}

    def prepare(self):
        """Give the variables new arrays, as a step does. Old ones remember their host copies."""
        for variable in self.variables:
            variable.assign(variable.value.copy())
        self.wait()

    def wait(self):
        self.jax.block_until_ready(self.tree())

    def to_host(self):
        host = self.device.with_memory_kind("pinned_host")
        self.pinned = self.jax.block_until_ready(self.jax.device_put(self.tree(), host))

    def to_device(self):
        return self.jax.block_until_ready(self.jax.device_put(self.pinned, self.device))

    def release(self):
        self.pinned = None

    def start_save(self, path):
        self.checkpointer.save(path, self.tree())
        return self.checkpointer.wait_until_finished

    def load(self, path):
        return self.jax.block_until_ready(self.checkpointer.restore(path, self.tree()))


class OnTorch:
    """PyTorch's plain copies, and its own checkpoints at their fastest: with a pinned cache."""

    peer = "torch.distributed.checkpoint"

    @staticmethod
    def card():
        import torch

        return torch.cuda.is_available() and torch.cuda.get_device_name()

    def __init__(self, variables):
        import torch
        from torch.distributed import checkpoint

        self.torch, self.checkpoint = torch, checkpoint
        self.tree = {str(n): variable.value.detach() for n, variable in enumerate(variables)}
        nbytes = sum(tensor.nbytes for tensor in self.tree.values())
        self.device = torch.empty(nbytes, dtype=torch.uint8, device="cuda")
        self.pinned = torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True)
        self.writer = checkpoint.FileSystemWriter(
            ".", thread_count=READERS, sync_files=False, cache_staged_state_dict=True
        )

    def prepare(self):
        self.wait()

    def wait(self):
        self.torch.cuda.synchronize()

    def to_host(self):
        for part in self.device.split(len(self.pinned)):
            self.pinned[: len(part)].copy_(part, non_blocking=True)

    def to_device(self):
        for part in self.device.split(len(self.pinned)):
            part.copy_(self.pinned[: len(part)], non_blocking=True)

    def release(self):
        pass

    def start_save(self, path):
        return self.checkpoint.async_save(
            self.tree, checkpoint_id=path, storage_writer=self.writer, no_dist=True
        ).result

    def load(self, path):
        self.checkpoint.load(self.tree, checkpoint_id=path, no_dist=True)


def with_adam_state(keras, model):
    """As in `workloads`, but drawn on the device, which is far quicker."""
    model.compile("adam", keras.losses.MeanSquaredError())
    model.optimizer.build(model.trainable_variables)
    for slot in model.optimizer.variables:
        if len(slot.shape):
            slot.assign(keras.random.uniform(slot.shape))
    return model


def read_and_hash(path):
    """The least that a load with checksums does, with no device and no new memory."""

    def read(first):
        block = np.empty(BLOCK_BYTES, np.uint8).data
        with open(path, "rb", buffering=0) as file:
            for offset in range(first * BLOCK_BYTES, path.stat().st_size, READERS * BLOCK_BYTES):
                xxhash.xxh3_64_intdigest(block[: os.preadv(file.fileno(), [block], offset)])

    with ThreadPoolExecutor(READERS) as pool:
        list(pool.map(read, range(READERS)))


def one_round(model, backend, folder, *, with_peer):
    """The seconds of each row."""
    seconds, ours, theirs = {}, folder / "model.h5", folder / "peer"

    def measure(row, action, *arguments):
        def to_the_end():
            result = action(*arguments)
            backend.wait()
            return result

        backend.prepare()
        seconds[row], result = timed(to_the_end)
        print(f"{row}: {seconds[row]:.3f} s", file=sys.stderr)
        return result

    measure("Stall: kerchive", lambda: kerchive.save_async(model, ours, durable=False)).result()
    ours.unlink()
    # After the stall, or in the first round that would find JAX's memory pinned already.
    measure(TO_HOST, backend.to_host)
    measure(TO_DEVICE, backend.to_device)
    backend.release()
    measure("Save: kerchive", lambda: kerchive.save(model, ours, durable=False))
    measure("Read and hash the file", read_and_hash, ours)
    measure("Load: kerchive", lambda: wait_for(kerchive.load(ours)))
    measure("Restore: kerchive", kerchive.restore, model, ours)
    ours.unlink()
    if with_peer:
        stall = f"Stall: {backend.peer}"
        finish = measure(stall, backend.start_save, theirs)
        returned = time.perf_counter()
        finish()
        seconds[f"Save: {backend.peer}"] = seconds[stall] + time.perf_counter() - returned
        measure(f"Load: {backend.peer}", backend.load, theirs)
        shutil.rmtree(theirs)
    return seconds


def compare(name, options):
    os.environ["KERCHIVE_GPU"] = "1"
    keras, kind = import_keras(name), {"jax": OnJax, "torch": OnTorch}[name]
    if not (card := kind.card()):
        print(f"{name}: skipped, as it finds no GPU.")
        return
    model = transformer(keras, options.width, with_adam_state)
    variables = state_of(model)
    backend = kind(variables)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        first, *rounds = (
            one_round(model, backend, Path(folder).resolve(), with_peer=not options.alone)
            for _ in range(options.rounds + 1)
        )
    nbytes = sum(variable.value.nbytes for variable in variables)
    print(f"{name} on {card}: {nbytes / 1e9:.2f} GB in {len(variables)} tensors.")
    print("  Seconds in the first round; median (range) of the others; over the pinned copy.")
    for row in first:
        copy = TO_HOST if row.startswith(("Stall", "Save", TO_HOST)) else TO_DEVICE
        times, copies = ([seconds[key] for seconds in rounds] for key in (row, copy))
        print(f"  {row:<38}{first[row]:7.3f}  {spread(times)}  {ratio(times, copies):.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keras", choices=("jax", "torch"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--width", type=int, default=2232, help="the transformer's")
    parser.add_argument("--folder", default=".", help="where the files go")
    parser.add_argument("--alone", action="store_true", help="leave the other libraries out")
    options = parser.parse_args()
    if options.keras:
        compare(options.keras, options)
    else:
        for name in "jax", "torch":
            subprocess.run([sys.executable, *sys.argv, "--keras", name], check=True)
