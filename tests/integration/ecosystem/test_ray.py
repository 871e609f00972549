"""Ray Train and Tune, on two nodes, with a worker that is killed. `make test-ray` runs it."""

import json
import os
import tempfile
from pathlib import Path

import pytest

import flavours
import kerchive
import manual
from cluster import on_ray

pytest.importorskip("ray", reason="Run `make test-ray`")
pytestmark = [pytest.mark.cluster, pytest.mark.only("jax", "torch")]


@pytest.fixture(scope="module")
def ray():
    # Its sockets' paths must be short.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
        pytest.MonkeyPatch.context() as patch,
    ):
        paths = [*map(str, flavours.IMPORT_PATH), os.environ.get("PYTHONPATH", "")]
        variables = {
            "HOME": home,
            "TMPDIR": home,
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "GLOO_SOCKET_IFNAME": "lo",
            "TPU_SKIP_MDS_QUERY": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "600",
        }
        for name, value in variables.items():
            patch.setenv(name, value)
        import ray.cluster_utils
        import ray.train
        import ray.tune

        # With one CPU on each node, two workers cannot share a node.
        node = {"num_cpus": 1, "object_store_memory": 100 << 20, "node_ip_address": "127.0.0.1"}
        cluster = ray.cluster_utils.Cluster()
        cluster.add_node(include_dashboard=False, **node)
        cluster.add_node(**node)
        ray.init(cluster.address, _node_ip_address="127.0.0.1")
        yield ray
        ray.shutdown()
        cluster.shutdown()


def outcomes(folder):
    return [json.loads(file.read_text()) for file in sorted(folder.glob("rank-*.json"))]


@pytest.mark.parametrize(
    "is_parallel",
    [True, pytest.param(False, marks=[pytest.mark.only("jax"), pytest.mark.thorough("jax")])],
)
def test_train_ends_bit_for_bit_after_a_worker_is_killed(ray, tmp_path, is_parallel):
    if flavours.current() == "jax":
        from ray.train.v2.jax import JaxTrainer as Trainer
    else:
        from ray.train.torch import TorchTrainer as Trainer
    config = {"folder": str(tmp_path), "workers": 2, "is_parallel": is_parallel}
    result = Trainer(
        on_ray.train,
        train_loop_config=config | {"options": {"every_steps": 2}},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(
            "run",
            str(tmp_path),
            failure_config=ray.train.FailureConfig(max_failures=2),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
        ),
    ).fit()
    # The last reports before the kill may not have reached Ray, which then leaves their files.
    step = outcomes(tmp_path)[0]["step"]
    expected = {"is_same": True, "step": step, "reasons": [], "writers": [2 if is_parallel else 1]}
    assert step and outcomes(tmp_path) == [expected] * 2
    assert len({file.read_text() for file in tmp_path.glob("node-*")}) == 2
    assert (result.metrics["epoch"], result.metrics["step"]) == (3, 15)
    assert [metrics["step"] for _, metrics in result.best_checkpoints] == [14, 15]
    assert not list(tmp_path.glob("run/checkpoint_*/*12.h5"))
    with kerchive.open(result.checkpoint.path) as archive:
        assert archive.metrics["loss"] == result.metrics["loss"]


@pytest.mark.only("torch")
def test_tune_resumes_a_trial_and_hears_of_every_epoch(ray, tmp_path):
    config = {"folder": str(tmp_path), "workers": 1, "is_parallel": False}
    epochs = []

    class Listener(ray.tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            epochs.append(result["epoch"])

    (result,) = ray.tune.Tuner(
        on_ray.train,
        param_space=config | {"options": {"every_epochs": 2, "every_steps": 7}},
        tune_config=ray.tune.TuneConfig(metric="loss", mode="min"),
        run_config=ray.tune.RunConfig(
            "run",
            str(tmp_path),
            failure_config=ray.tune.FailureConfig(max_failures=1),
            verbose=0,
            callbacks=[Listener()],
        ),
    ).fit()
    assert outcomes(tmp_path) == [{"is_same": True, "step": 7, "reasons": [], "writers": [1]}]
    assert epochs == [1, 2, 2, 3, 3]
    assert kerchive.Run(Path(result.checkpoint.path)).steps() == [15]


@pytest.mark.only("torch")
@pytest.mark.thorough("torch")
def test_the_docstrings_example_runs(ray, tmp_path):
    manual.assert_example_runs(kerchive.ray.Checkpoint, tmp_path)
