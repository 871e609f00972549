"""Workers that the real `torchrun --max-restarts` starts again, on the store that it keeps."""

import json
import socket

import pytest

import flavours

pytestmark = [pytest.mark.cluster, pytest.mark.only("torch")]
SCRIPT = """
import json, os, sys
sys.modules["tensorflow"] = None
import keras, numpy as np, torch.distributed as dist, kerchive

folder, attempt = sys.argv[1], int(os.environ["TORCHELASTIC_RESTART_COUNT"])
store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
rank = int(os.environ["RANK"])
# Gloo would read the dead attempt's addresses, so its keys go. Those of kerchive stay.
if not rank:
    for key in store.list_keys():
        if "gloo" in key or "/cpu/" in key:
            store.delete_key(key)
    store.set(f"cleared-{attempt}", "1")
store.get(f"cleared-{attempt}")
dist.init_process_group("gloo")
# With no seed: each worker draws its own weights, and is then given the chief's.
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
model.compile("sgd", "mse")

def die(batch, logs):
    if (attempt, rank, int(model.optimizer.iterations.numpy())) == (0, 1, 6):
        os._exit(9)

checkpoint = kerchive.Checkpoint(f"{folder}/run", timeout=60, background=False, signals=())
killer, x = keras.callbacks.LambdaCallback(on_train_batch_begin=die), np.ones((8, 4))
model.fit(x, x, batch_size=2, epochs=3, verbose=0, callbacks=[killer, checkpoint])
with open(f"{folder}/rank-{rank}.json", "w") as file:
    json.dump([attempt, checkpoint.resumed.step, int(model.optimizer.iterations.numpy())], file)
"""


def test_they_go_on_from_their_checkpoint(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"
    launch = "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1", *address
    script = flavours.script(tmp_path / "train.py", SCRIPT)
    flavours.run(*launch, script, tmp_path, variables={"GLOO_SOCKET_IFNAME": "lo"})
    outcomes = [json.loads(file.read_text()) for file in tmp_path.glob("rank-*.json")]
    assert outcomes == [[1, 4, 12]] * 2
