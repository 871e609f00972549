"""Two real processes make stock Keras's calls under `patch_keras`."""

import contextlib
import json
import socket

import pytest

import flavours

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.only("jax", "torch", "tf_keras"),
    pytest.mark.thorough("jax", "tf_keras"),
]
LAYOUT = {"jax": "model", "torch": "data", "tf_keras": "chief"}.get(flavours.current())


def test_workers_make_calls_together_and_alone_and_each_keeps_its_own_state(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        ports = a.getsockname()[1], b.getsockname()[1]
    with contextlib.ExitStack() as stack:
        log, workers = stack.enter_context(open(tmp_path / "log", "a")), []
        for rank in range(2):
            (tmp_path / str(rank)).mkdir()
            arguments = "-m", "cluster.patched", LAYOUT, tmp_path, rank, *ports
            workers.append(stack.enter_context(flavours.start(*arguments, stdout=log, stderr=log)))
            stack.callback(workers[-1].kill)
        statuses = [worker.wait(400) for worker in workers]
    assert statuses == [0, 0], (tmp_path / "log").read_text()[-6000:]
    for rank in range(2):
        seen = json.loads((tmp_path / f"seen-{rank}.json").read_text())
        assert seen == {"are_same": [True] * 3, "own": [10 + rank, 20 + rank, 30]}
        assert (tmp_path / f"spread-{rank}.h5").exists() == (LAYOUT == "chief")
    assert len(list(tmp_path.glob("0/[12]-*.h5"))) == 2
    assert list((tmp_path / "1").iterdir()) == []
