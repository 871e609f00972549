"""Saves that write on another thread."""

import concurrent.futures
import io
import json
import threading

import numpy as np
import pytest

import flavours
import kerchive
from kerchive import Run
from servers import buckets, processes
from zoo.base import X, Y, assert_same, compiled, mlp, values


class Gate:
    """A file that takes no bytes until it is opened."""

    def __init__(self):
        self.opened, self.content = threading.Event(), bytearray()

    def write(self, data):
        assert self.opened.wait(120)
        self.content += data


def test_a_background_save_holds_the_state_as_it_was(path):
    model, state, gate = compiled(mlp(300, inputs=4)), {"array": np.zeros(300_000)}, Gate()
    model.train_on_batch(X, np.tile(Y, 150))
    expected = values(model.weights)
    future = kerchive.save_async(model, gate, state=state)
    model.train_on_batch(X, np.tile(Y, 150))
    state["array"] += 1
    assert not future.done()
    gate.opened.set()
    # The next one uses the same memory, so it must wait.
    kerchive.save_async(model, path.with_name("next.h5"), state=state)
    assert future.done()
    path.write_bytes(gate.content)
    kerchive.restore(model, path, state=state)
    assert_same(values(model.weights), expected)
    assert not state["array"].any()


@pytest.mark.once("jax")
def test_a_failed_write_is_raised_once_by_whatever_comes_next(path):
    model = mlp()
    path.touch()
    for after in (lambda: kerchive.save(model, path), Run(path.parent).wait):
        kerchive.save_async(model, path / "below a file.h5")
        with pytest.raises(kerchive.StoreError, match="below a file"):
            after()
    assert isinstance(kerchive.save_async(model, path / "x.h5").exception(), kerchive.StoreError)
    assert Run(path.parent).save(1, model, background=True).result().tensors == 4


@pytest.mark.once("jax")
def test_the_interpreter_waits_for_a_write_and_fails_if_it_does(path):
    program = """if True:
        import io, sys, time, keras, kerchive

        class Slow(io.FileIO):
            def write(self, data):
                time.sleep(0.2)
                return super().write(data)

            def flush(self):
                if not self.closed:
                    raise OSError("the disk is on fire")

        kerchive.save_async(keras.Sequential(), Slow(sys.argv[1], "w"), state={"a": b"x" * 999})
    """
    with flavours.start("-c", program, path) as process:
        errors = process.communicate(timeout=300)[1]
    assert (process.returncode, "the disk is on fire" in errors) == (1, True), errors
    assert kerchive.open(path).state == {"a": b"x" * 999}


@pytest.mark.only("torch")
def test_a_run_in_a_bucket_is_written_and_pruned_before_the_interpreter_ends(tmp_path):
    program = """if True:
        import json, sys, keras, kerchive

        options = json.loads(sys.argv[2])
        run = kerchive.Run(sys.argv[1], keep=kerchive.Keep(2), storage_options=options)
        for step in range(4):
            run.save(step, keras.Sequential(), background=True)
    """
    with buckets.moto(tmp_path) as server, pytest.MonkeyPatch.context() as patch:
        for name, value in processes.CLIENT_ENVIRONMENT.items():
            patch.setenv(name, value)
        url, options = f"{server.url}/run", {"storage_options": server.options}
        flavours.run("-c", program, url, json.dumps(server.options))
        assert (Run(url, **options).steps(), kerchive.open(url, **options).step) == ([2, 3], 3)
        with pytest.raises(kerchive.StoreError, match="no bucket"):
            Run("s3://absent/run", **options).latest()


@pytest.mark.once("jax")
def test_no_interruption_leaves_a_later_save_or_the_exit_waiting(tmp_path):
    counts = flavours.run("-m", "training.interrupted", tmp_path).split()
    assert [int(count) > 200 for count in counts] == [True, True]
    assert kerchive.open(tmp_path / "second.h5").metadata == "last"


@pytest.mark.once("jax")
def test_a_save_from_a_hook_keeps_its_copy_until_it_is_written(path):
    model, gate = mlp(), Gate()

    class Saving:
        def get_state(self):
            kerchive.save_async(model, gate, state={"array": np.ones(1000)})
            threading.Timer(0.2, gate.opened.set).start()

        def set_state(self, state):
            pass

    kerchive.save_async(model, path, state={"array": np.zeros(1000), "hook": Saving()}).result()
    assert gate.opened.is_set()
    assert kerchive.open(io.BytesIO(gate.content)).state["array"].all()


@pytest.mark.once("jax")
def test_the_future_times_out_and_runs_its_callbacks():
    gate, called = Gate(), threading.Event()
    future = kerchive.save_async(mlp(), gate)
    future.add_done_callback(lambda _: called.set())
    assert future.running() and not future.cancel()
    with pytest.raises(TimeoutError):
        future.result(0.01)
    gate.opened.set()
    assert concurrent.futures.wait([future]).done == {future}
    assert called.wait(120) and future.result(0).tensors == 4
