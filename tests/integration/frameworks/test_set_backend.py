"""`keras.config.set_backend` imports Keras anew, and kerchive goes on with the new one."""

import pytest

import flavours
from places import OLD_FILES

pytestmark = [pytest.mark.only("torch"), pytest.mark.also_needs(flavour="jax")]
SCRIPT = """
import sys, warnings
warnings.simplefilter("ignore")
sys.modules["tensorflow"] = None
import keras, numpy as np, pytest, kerchive
from legacy.references import assert_predicts

old, folder = sys.argv[1:]
first = kerchive.load(f"{old}.h5")
kerchive.save(first, f"{folder}/first.h5")
keras.config.set_backend("jax")
import keras

with pytest.raises(kerchive.UsageError, match="before keras.config.set_backend"):
    kerchive.save(first, f"{folder}/stale.h5")
second = kerchive.load(f"{folder}/first.h5")
kerchive.save(second, f"{folder}/second.h5")
for model in second, kerchive.load(f"{folder}/second.h5"), kerchive.load(f"{old}.h5"):
    assert all(isinstance(layer, keras.Layer) for layer in (model, *model.layers))
    assert_predicts(model, dict(np.load(f"{old}.npz")))
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
model.compile("sgd", "mse")
model.fit(np.ones((2, 2)), np.ones((2, 2)), callbacks=[kerchive.Checkpoint(f"{folder}/run")])
print(kerchive.open(f"{folder}/run").step)
"""


def test_saves_loads_and_stand_ins_follow_the_new_back_end(tmp_path):
    with_stand_ins = OLD_FILES / "tf215_slice_and_reduce"
    assert flavours.run("-c", SCRIPT, with_stand_ins, tmp_path).split()[-1] == "1"
