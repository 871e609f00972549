"""What differs on Windows. `make test-windows` runs this file alone, under Wine."""

import os
import subprocess
import sys

import numpy as np
import pytest

import kerchive

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="It needs Windows.")
X = np.ones((8, 4), "float32")
RESUMING = """
import os, sys
import keras, numpy as np, kerchive

keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input((4,)), keras.layers.Dropout(0.5), keras.layers.Dense(2)])
model.compile("adam", "mse")
die = lambda epoch, logs: os._exit(9) if epoch == int(sys.argv[2]) else None
callbacks = [kerchive.Checkpoint(sys.argv[1]), keras.callbacks.LambdaCallback(on_epoch_begin=die)]
model.fit(np.random.rand(8, 4), np.ones((8, 2)), 4, epochs=5, verbose=0, callbacks=callbacks)
print(model.get_weights()[0].tobytes().hex())
"""


def new_model():
    import keras

    return keras.Sequential([keras.Input((4,)), *(keras.layers.Dense(64) for _ in range(3))])


def assert_same(first, second):
    np.testing.assert_array_equal(first(X), second(X))


@pytest.mark.parametrize("name", ["model.h5", "é层.keras"])
@pytest.mark.parametrize("spell", [str, "file://{}".format, lambda path: path.as_uri()])
def test_each_spelling_of_a_path(tmp_path, name, spell):
    kerchive.save(model := new_model(), spell(tmp_path / name))
    assert os.listdir(tmp_path) == [name]
    assert_same(kerchive.load(spell(tmp_path / name)), model)


def test_a_file_that_kerchive_has_open_is_replaced(tmp_path):
    path = tmp_path / "model.h5"
    kerchive.save(new_model(), path, state={"old": np.arange(1 << 18)})
    with kerchive.open(path) as reader:
        kerchive.save(model := new_model(), path)
        assert reader.state["old"][-1] == (1 << 18) - 1
    assert_same(kerchive.load(path), model)
    assert os.listdir(tmp_path) == ["model.h5"]


def test_a_file_that_another_program_holds_stays_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("kerchive.stores.timeouts.FIRST_PAUSE_SECONDS", 0.01)
    kerchive.save(model := new_model(), path := tmp_path / "model.h5")
    with open(path, "rb"), pytest.raises(kerchive.StoreError, match="another program has it open"):
        kerchive.save(new_model(), path)
    assert_same(kerchive.load(path), model)
    assert os.listdir(tmp_path) == ["model.h5"]


def test_shards_are_looked_for_beside_their_index(tmp_path, monkeypatch):
    (tmp_path / "good").mkdir()
    monkeypatch.chdir(tmp_path)
    for model, folder in ((new_model(), tmp_path), (good := new_model(), tmp_path / "good")):
        model.save_weights(str(folder / "w.weights.json"), max_shard_size=2e-5)
    for index in ("good/w.weights.json", "good\\w.weights.json", tmp_path / "good/w.weights.json"):
        kerchive.restore(blank := new_model(), index)
        assert_same(blank, good)


def test_a_killed_fit_goes_on_exactly(tmp_path):
    (script := tmp_path / "train.py").write_text(RESUMING)

    def run(folder, dies_at):
        command = [sys.executable, script, tmp_path / folder, str(dies_at)]
        return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)

    assert run("killed", 3).returncode == 9
    resumed = run("killed", -1)
    assert "Resumed" in resumed.stderr and resumed.stdout == run("whole", -1).stdout != ""
