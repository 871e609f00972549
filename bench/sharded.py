"""Two workers that each hold half of a model: kerchive beside Orbax and PyTorch's own checkpoints.

With --planning, it times the chief's work for many workers instead, with no tensors.
"""

import argparse
import contextlib
import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

import usage
from timing import spread, touch_memory, wait_for

import flavours

WIDTH, LAYERS, REPEATS = 2048, 16, 5
STATE = 3 * LAYERS * 4 * WIDTH * (WIDTH + 1)


def jax_peer(variables):
    import jax
    import orbax.checkpoint

    checkpointer = orbax.checkpoint.StandardCheckpointer()
    tree = {str(number): variable.value for number, variable in enumerate(variables)}
    # It fails on the replicated arrays as Keras makes them, which are 0.05% of the bytes.
    tree = {name: array for name, array in tree.items() if not array.is_fully_replicated}
    like = {n: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding) for n, a in tree.items()}

    def save(path):
        checkpointer.save(path, tree)
        checkpointer.wait_until_finished()

    return "Orbax", save, lambda path: jax.block_until_ready(checkpointer.restore(path, like))


def torch_peer(variables):
    import torch
    from torch.distributed import checkpoint

    tree = {str(number): variable.value.detach() for number, variable in enumerate(variables)}

    def load(path):
        fresh = {name: torch.empty_like(tensor) for name, tensor in tree.items()}
        checkpoint.load(fresh, checkpoint_id=path)
        return fresh

    return "torch.distributed.checkpoint", lambda p: checkpoint.save(tree, checkpoint_id=p), load


def work(rank, port, folder):
    from cluster.joining import join

    join(rank, [port], "model")
    import keras
    import numpy as np

    import kerchive
    from kerchive.distributed import worker_group

    stack = [keras.layers.Dense(WIDTH, name=f"n{n}_wide") for n in range(LAYERS)]
    model = keras.Sequential([keras.Input((WIDTH,)), *stack])
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    variables = [*model.weights, *model.optimizer.variables]
    # Orbax compresses, and would have little to do with slots that are all zeros.
    noise = np.random.default_rng(0).normal(size=(WIDTH, WIDTH)).astype("float32")
    for variable in variables:
        if variable.ndim == 2:
            variable.assign(noise)
    wait_for(model)
    peer = (jax_peer if keras.backend.backend() == "jax" else torch_peer)(variables)
    ours = "kerchive", lambda p: kerchive.save(model, p), lambda p: wait_for(kerchive.load(p))
    workers, rows = worker_group(None), {}
    for repeat in range(REPEATS + 1):
        for name, *actions in ours, peer:
            path = str(folder / f"{name}-{repeat}")
            for verb, action in zip(("save", "load"), actions, strict=True):
                os.sync()
                touch_memory(STATE)
                with usage.measured() as used:
                    workers.poll("wait", None, list)
                    started = time.perf_counter()
                    result = action(path)
                    workers.poll("wait", None, list)
                    seconds = time.perf_counter() - started
                del result
                moved = used.written if verb == "save" else used.read
                # The first round pays for imports.
                if repeat:
                    rows.setdefault(f"{verb}, {name}", []).append((seconds, moved, used.peak))
            if rank == 0:
                shutil.rmtree(path) if os.path.isdir(path) else os.remove(path)
    (folder / f"{rank}.json").write_text(json.dumps(rows))


def compare(backend):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    environment = os.environ | flavours.environment(backend)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        commands = ([sys.executable, __file__, "--worker", f"{r} {port} {folder}"] for r in (0, 1))
        workers = [stack.enter_context(subprocess.Popen(c, env=environment)) for c in commands]
        for worker in workers:
            stack.callback(worker.kill)
        if any(worker.wait() for worker in workers):
            sys.exit("A worker failed.")
        both = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in (0, 1)]
    print(f"{backend}, {STATE / 1e6:.0f} MB: seconds, share of the state moved, and MB added")
    for row in sorted(both[0], reverse=True):
        moved, peak = (
            max(statistics.median(trial[column] for trial in rows[row]) for rows in both)
            for column in (1, 2)
        )
        times = spread([trial[0] for trial in both[0][row]])
        print(f"  {row:<36}{times}  {moved / STATE:.3f}  {peak / 1e6:.0f}")


def plan(tensors=1000, workers=256):
    """Time what the chief does for 1 TB: from the workers' messages to the file's layout on S3."""
    import msgspec

    from kerchive.distributed import holdings
    from kerchive.formats.native.partition import Sharing
    from kerchive.formats.native.writer import ArchiveWriter
    from kerchive.snapshot import Snapshot
    from kerchive.snapshot.manifest import Manifest, State, TensorInfo, WriterInfo
    from kerchive.snapshot.regions import Box

    side, step = 16_384, 16_384 // workers
    infos = {f"w{n}": TensorInfo("float32", (side, side), 4 * side**2) for n in range(tensors)}
    boxes = [[[((0, side), (r * step, (r + 1) * step))]] * tensors for r in range(workers)]
    messages = list(map(msgspec.msgpack.encode, boxes))
    started = time.perf_counter()
    sent = msgspec.convert(list(map(msgspec.msgpack.decode, messages)), list[list[list[Box]]])
    tilings = holdings.tile(infos, sent)
    manifest = Manifest(2, WriterInfo("", "keras3", "", "", ""), "model", infos, State())
    manifest.chunks = {path: tiled.chunk for path, tiled in tilings.items()}
    writer = ArchiveWriter(
        Snapshot(manifest, None), Sharing(workers, tilings, frozenset(), 5 << 20)
    )
    seconds, part = time.perf_counter() - started, writer.skeleton.partition.part_bytes
    print(
        f"{tensors:,} tensors on {workers} workers: planned in {seconds:.2f} s. "
        f"{writer.size / 1e12:.3f} TB, of which {1 - manifest.tensor_bytes() / writer.size:.2%} is "
        f"padding, in {-(-writer.size // part):,} parts of {part / 1e6:.0f} MB."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", default=["jax", "torch"])
    parser.add_argument("--planning", action="store_true")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        rank, port, folder = options.worker.split(" ", 2)
        work(int(rank), int(port), Path(folder))
    elif options.planning:
        plan()
    else:
        for backend in options.backends:
            compare(backend)
