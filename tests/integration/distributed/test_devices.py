"""Several devices in one process, and an engine of the user's own."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import flavours
import kerchive
from zoo.base import assert_same, mlp, values

pytestmark = pytest.mark.cluster

TWO_DEVICES = """
    import os, shutil, sys
    os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
    os.chdir(sys.argv[1])
    import contextlib, flavours, kerchive

    if flavours.current() == "jax":
        import keras

        spread = keras.distribution
        mesh = spread.DeviceMesh((1, 2), ["batch", "model"], spread.list_devices())
        layouts = spread.LayoutMap(mesh)
        layouts[".*wide/kernel"] = (None, "model")
        scope = spread.ModelParallel(layout_map=layouts, batch_dim_name="batch").scope
    else:
        import tensorflow as tf

        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(cpu, halves)
        scope = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope
    from cluster import jobs
    from training import fits

    def train():
        fits.seed_everything()
        with scope():
            model, checkpoint = jobs.network(), kerchive.Checkpoint("run", every_steps=3)
            data = kerchive.Batches(jobs.X, jobs.Y, batch_size=8)
            history = model.fit(data, epochs=2, verbose=0, callbacks=[checkpoint])
        return fits.outcome(model, history), checkpoint

    whole, checkpoint = train()
    checkpoint.run.delete(10)
    again, checkpoint = train()
    print(again == whole, checkpoint.resumed.step, checkpoint.resumed.exact)
    print(*kerchive.restore(plain := jobs.network(), "run").notes)
    print(fits.values(plain.weights)[0].tobytes().hex() == whole["variables"][0])
    if flavours.current() == "jax":
        def frozen(axes):
            layouts = spread.LayoutMap(mesh)
            layouts[".*wide/kernel"] = axes
            with spread.ModelParallel(layout_map=layouts, batch_dim_name="batch").scope():
                (model := jobs.network()).get_layer("wide").trainable = False
            return model

        kerchive.save(frozen((None, "model")), "frozen.h5")
        assert not kerchive.restore(frozen((None, "model")), "frozen.h5").notes
        assert kerchive.restore(frozen(("model", None)), "frozen.h5").notes
"""


@pytest.mark.only("jax", "tensorflow", "tf_keras")
def test_two_devices_resume_exactly_and_one_device_says_that_it_does_not(tmp_path):
    lines = flavours.run(flavours.script(tmp_path / "devices.py", TWO_DEVICES), tmp_path)
    other_way = "the variables are spread over the devices in another way"
    assert lines.splitlines() == ["True 9 True", other_way, "True"]


class Threads:
    size = 3

    def __init__(self, rank, slots, barrier):
        self.rank, self.slots, self.barrier = rank, slots, barrier

    def all_gather(self, message):
        self.slots[self.rank] = message
        self.barrier.wait()
        messages = list(self.slots)
        self.barrier.wait()
        return messages


@pytest.mark.only("torch")
def test_another_engine_plugs_in(tmp_path):
    slots, barrier = [None] * 3, threading.Barrier(3)
    models, fresh = [mlp(name="net") for _ in range(3)], [mlp() for _ in range(3)]

    def work(rank):
        run, state = kerchive.Run(tmp_path, cluster=Threads(rank, slots, barrier)), {"rank": None}
        run.save(1, models[rank], state={"rank": rank})
        return run.restore(fresh[rank], state=state).step, state["rank"], run.steps()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, range(3))) == [(1, rank, [1]) for rank in range(3)]
    assert_same(values(fresh[2].weights), values(models[0].weights))
    with pytest.raises(kerchive.ClusterError, match=r"Timed out after 0\.1 s"):
        kerchive.save(models[0], tmp_path / "x.h5", cluster=Threads(0, slots, barrier), timeout=0.1)
    barrier.abort()
