"""Every layer of Keras 2, in each of its formats, against tf_keras's own results."""

import numpy as np
import pytest

import flavours
import kerchive
from legacy.references import assert_predicts, assert_trains_on
from zoo.base import FLAVOUR, X, layers

pytestmark = [
    pytest.mark.only(*flavours.KERAS3),
    pytest.mark.thorough("jax", "tensorflow"),
    pytest.mark.also_needs(flavour="tf_keras"),
]
NAMES = ["vectors", "sequences", "recurrent", "images", "tokens", "operations", "nested"]
NAMES += ["old_sgd", "old_amsgrad", "old_rmsprop", "old_adadelta", "old_adamax"]
NAMES += ["sgd", "adamw", "rmsprop", "adagrad", "adafactor"]


@pytest.fixture
def folder(written_by_tf_keras):
    return written_by_tf_keras


@pytest.mark.parametrize("ending", ["h5", "keras", "kerchive"])
@pytest.mark.parametrize("model", NAMES)
def test_keras_3_gives_the_same_numbers(folder, model, ending, path):
    if model == "tokens" and FLAVOUR != "tensorflow":
        pytest.skip("Keras 3 runs these layers inside a model on TensorFlow alone")
    recorded = dict(np.load(folder / f"{model}.npz"))
    loaded = kerchive.load(folder / f"{model}.{ending}", into="keras3")
    if ending == "h5":
        kerchive.save(loaded, path, durable=False)
        loaded = kerchive.load(path)
    assert_predicts(loaded, recorded)
    # Keras 2 leaves the state of its older optimizers out of an archive.
    if "t0" in recorded and not (model.startswith("old_") and ending == "keras"):
        target = [recorded["t0"], recorded["t1"]] if "t1" in recorded else recorded["t0"]
        assert_trains_on(loaded, recorded | {"t0": target})


def test_bytecode_of_this_python_runs_with_consent_alone(folder):
    with pytest.raises(kerchive.TrustError, match="run_code=True"):
        kerchive.load(folder / "lambda.h5")
    for consent, expected in [
        ({"run_code": True}, 3 * X + 1),
        ({"custom_objects": {"scale": lambda x: -x}}, -X),
    ]:
        model = kerchive.load(folder / "lambda.h5", **consent)
        np.testing.assert_allclose(model.predict_on_batch(X), expected, atol=1e-6)


def test_what_is_lacking_is_listed_at_once(folder):
    class Own(layers.Dense):
        pass

    with pytest.raises(kerchive.TrustError, match=r'custom_objects=\{"Own": Own\}'):
        kerchive.load(folder / "own.h5")
    assert type(kerchive.load(folder / "own.h5", custom_objects=[Own]).layers[1]) is Own
    with pytest.raises(kerchive.RebuildError, match=r"(?s)digamma.*lgamma.*Own"):
        kerchive.load(folder / "unsupported.h5")
