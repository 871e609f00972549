"""Lambdas in Keras's files load with no consent and no TensorFlow, and give their old numbers."""

import base64
import json
import marshal
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from lambdas import functions
from lambdas.evaluating import bytecode

import flavours
import forks
import kerchive
from cli.terminal import kerchive_
from kerchive.introspection.formulas import names
from legacy.references import assert_close, assert_predicts, assert_trains_on
from zoo.base import FLAVOUR, functional, keras, layers

pytestmark = [
    pytest.mark.only(*flavours.KERAS3),
    pytest.mark.thorough("jax", "tensorflow"),
]
WRITTEN = Path(functions.__file__).with_name("written")
BYTECODE = bytecode()
GIVEN = {"latent_dim": 3}


def recorded(name):
    return dict(np.load((WRITTEN / name).with_suffix(".npz")))


IMAGES = recorded("functions")["x0"]


def config_of_functions():
    with zipfile.ZipFile(WRITTEN / "functions.keras") as archive:
        return json.loads(archive.read("config.json"))


def written(path, code, closure=None, version="2.2.4", shape=(4, 4, 4)):
    """The JSON of a model with one Lambda, whose `code` is bytes or else source for this Python."""
    if isinstance(code, str):
        code = marshal.dumps(functions.function(code, {}).__code__)
    config = {"name": "own", "batch_input_shape": [None, *shape], "function_type": "lambda"}
    config["function"] = [base64.b64encode(code).decode(), None, closure]
    layer = {"class_name": "Lambda", "config": config}
    model = {"class_name": "Sequential", "config": [layer], "keras_version": version}
    (file := path.with_suffix(".json")).write_text(json.dumps(model))
    return file


@pytest.mark.parametrize("python", BYTECODE if flavours.IS_THOROUGH else ["2.7", "3.8", "3.14"])
def test_each_pythons_bytecode_gives_the_old_numbers(python, tmp_path, monkeypatch):
    config = config_of_functions() | {"keras_version": "2.15.0"}
    for layer in config["config"]["layers"][1:]:
        stored, raw = layer["config"]["function"], BYTECODE[python][layer["name"]]
        # As Keras wrote it up to 2.1.1, and as it has since.
        is_early = python in ("2.7", "3.5")
        text = raw.decode("raw_unicode_escape") if is_early else base64.encodebytes(raw).decode()
        stored[0] = text
    (file := tmp_path / "model.json").write_text(json.dumps(config))
    assert not kerchive.open(file).needs_trust
    loads = marshal.loads
    monkeypatch.setattr(
        marshal, "loads", lambda raw: loads(raw) if b"train.py" not in raw else 1 / 0
    )
    assert_predicts(kerchive.load(file), recorded("functions"))


def test_python_2_unpacks_parameters_and_rounds_a_division_down(path):
    model = kerchive.load(written(path, BYTECODE["2.7"]["rounds_down"], [2]))
    assert_close(model.predict_on_batch(IMAGES), IMAGES[:, :1])
    function = kerchive.load(written(path, BYTECODE["2.7"]["division"])).layers[0].function
    assert_close(keras.ops.convert_to_numpy(function(keras.ops.array([[3, 5]]))), np.array([[1]]))


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
def test_masks_and_whole_numbers_are_as_they_were():
    model, expected = kerchive.load(WRITTEN / "masks.h5"), recorded("masks")
    assert_predicts(model, expected)
    found = model.predict_on_batch(expected["x0"])
    assert [y.dtype for y in found] == [expected[f"y{n}"].dtype for n in range(len(found))]


@pytest.mark.parametrize("name", ["siamese.h5", "siamese.keras"])
def test_a_global_comes_from_the_caller_and_the_model_trains(name):
    assert kerchive.open(WRITTEN / name).needs_trust.custom_objects == ["latent_dim"]
    for options in {}, {"run_code": True}:
        with pytest.raises(kerchive.TrustError) as caught:
            kerchive.load(WRITTEN / name, **options)
        assert "custom_objects={'latent_dim': ...}" in str(caught.value)
        assert "mean, log_var = args" in str(caught.value) and "run_code" not in str(caught.value)
    assert_predicts(model := kerchive.load(WRITTEN / name, custom_objects=GIVEN), recorded(name))
    assert_trains_on(model, recorded(name))


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
def test_its_copies_need_nothing_in_a_fresh_process(tmp_path):
    copies = []
    for name in "functions.keras", "siamese.h5", "masks.h5":
        model = kerchive.load(WRITTEN / name, custom_objects=GIVEN)
        shutil.copy((WRITTEN / name).with_suffix(".npz"), tmp_path)
        for ending in ".h5", ".keras":
            kerchive.save(model, copy := (tmp_path / name).with_suffix(ending), durable=False)
            assert not kerchive.open(copy).needs_trust
            copies.append(copy)
        # Consent to run code changes nothing of their meaning.
        assert_predicts(kerchive.load(copies[-2], run_code=True), recorded(name))
    options = ["--with-tensorflow"] if FLAVOUR == "tensorflow" else []
    assert len(forks.run("-m", "legacy.references", *options, *copies).split()) == len(copies)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            functions.EXACT["resize"],
            recorded("functions")[f"y{[*functions.EXACT].index('resize')}"],
        ),
        ("lambda x: x[:, : K.shape(x)[1] // 3, -K.shape(x)[2] + 1 :]", IMAGES[:, :1, 1:]),
        ("lambda x: x * K.cast(K.cast(K.shape(x)[1] / 3, 'int32'), 'float32')", IMAGES),
        ("lambda x: x * tf.cast(tf.cast(tf.shape(x)[1] * 0.7, tf.int32), x.dtype)", 2 * IMAGES),
        ("lambda x: K.reshape(x, (K.shape(x)[0], -1, 4))", IMAGES.reshape(2, 16, 4)),
    ],
    ids=["resize", "slice", "quotient", "product", "reshape"],
)
def test_sizes_may_be_unknown_until_it_predicts(path, source, expected):
    model = kerchive.load(written(path, source, version="2.4.0", shape=(None, None, 4)))
    assert_close(model.predict_on_batch(IMAGES), expected)


def test_the_caller_gives_values_helpers_modules_or_the_whole_function(path):
    file = written(path, "lambda x: helper(x) * own + B.sqrt(x * 0 - 1)")
    given = {"helper": keras.ops.tanh, "own": np.float32(3), "B": keras.backend}
    assert_close(
        kerchive.load(file, custom_objects=given).predict_on_batch(IMAGES), 3 * np.tanh(IMAGES)
    )
    model = kerchive.load(written(path, "lambda x: x + 1"), custom_objects={"own": lambda x: 2 * x})
    assert_close(model.predict_on_batch(IMAGES), 2 * IMAGES)


@pytest.mark.parametrize(
    ("source", "why"),
    [
        ("lambda x: __import__('os').system('\\x1b[2J')", "method system"),
        ("lambda x: tf.io.read_file(x)", r"calls tf\.io\.read_file, which has no stand-in"),
        ("lambda x: ops.sum(x)", "does not say what ops is"),
        ("lambda x: K.relu(x) if x.shape[1] else x", "a branch"),
    ],
)
def test_anything_else_is_refused_and_shown(path, source, why):
    file = written(path, source)
    with pytest.raises(kerchive.TrustError, match=f"(?s){why}.*'own': .*run_code=True") as caught:
        kerchive.load(file)
    shown = "x.shape[1]" if " if " in source else source
    assert shown in str(caught.value) and "\x1b" not in str(caught.value)
    assert kerchive.open(file).needs_trust.run_code


def test_inspect_shows_what_can_be_read(path):
    file = written(path, "def f(x):\n    y = open('\\x1b[2J')\n    return y if x else exit()")
    shown = kerchive_("inspect", "--source", file).stdout
    assert "\ndef f(x):\n    y = open('\\x1b[2J')\n" in shown and "exit" in shown
    assert "it has a branch" in shown and "\x1b" not in shown


def test_another_pythons_code_is_never_run_and_its_function_can_be_given(path):
    file = written(path, BYTECODE["3.8"]["branch"], [1.0])
    with pytest.raises(kerchive.TrustError, match=r"(?s)another Python.*scale > 0") as caught:
        kerchive.load(file, run_code=True)
    assert "run_code" not in str(caught.value)
    model = kerchive.load(file, custom_objects={"own": keras.ops.relu})
    assert_close(model.predict_on_batch(IMAGES), np.maximum(IMAGES, 0))


@pytest.mark.parametrize(
    ("source", "why"),
    [("lambda x: x * 9**9**9", "larger than any"), ("lambda x: sum(x)", "nothing but a list")],
)
def test_a_formula_that_fails_says_why(path, source, why):
    with pytest.raises(kerchive.KerchiveError, match=why):
        kerchive.load(written(path, source))


def test_resizing_is_that_of_the_tensorflow_that_ran_it(path):
    def first_row(python, version):
        model = kerchive.load(written(path, BYTECODE[python]["resize"], None, version, (1, 2, 1)))
        return model.predict_on_batch(np.array([0.0, 4]).reshape(1, 1, 2, 1))[0, 0, :, 0].tolist()

    assert first_row("3.6", "2.2.4") == [0, 2, 4, 4]
    assert first_row("3.6", "2.4.0") == first_row("3.8", "2.3.1") == [0, 1, 3, 4]
    with pytest.raises(kerchive.TrustError, match="TensorFlow 1's or 2's"):
        first_row("3.6", "2.3.1")


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_keras_3s_lambdas_are_translated_unless_a_name_is_in_doubt(tmp_path, name):
    def saved(source, *more):
        function = functions.function(source, {"keras": keras, "ops": keras.ops, "K": keras.ops})
        model = functional(layers.Lambda(function, lambda shape: shape), *more)
        model.save(tmp_path / name)
        return model

    x, source = IMAGES[0, 0], "lambda x: ops.tanh(x) * scale + keras.ops.nn.relu(K.square(x))"
    model = saved(source, layers.Dense(2, lambda x: x * x))
    loaded = kerchive.load(tmp_path / name)
    np.testing.assert_array_equal(loaded.predict_on_batch(x), model.predict_on_batch(x))
    # The old `K.concatenate` joins along the last axis, and that of `keras.ops` along the first.
    model = saved("lambda x: K.concatenate([x[:1], x[1:]])")
    with pytest.raises(kerchive.TrustError, match="does not say what K is"):
        kerchive.load(tmp_path / name)
    loaded = kerchive.load(tmp_path / name, custom_objects={"K": keras.ops})
    np.testing.assert_array_equal(loaded.predict_on_batch(x), x)


def test_each_listed_function_has_a_stand_in():
    from kerchive.legacy.stand_ins import backend, old_tensorflow

    listed = {name.rpartition(".")[::2] for name in names.FUNCTIONS}
    assert {name for home, name in listed if home == "keras.backend"} == backend.FUNCTIONS.keys()
    assert {n for home, n in listed if "tensorflow" in home} <= old_tensorflow.FUNCTIONS.keys()


@pytest.mark.thorough(*flavours.KERAS3)
@pytest.mark.also_needs(flavour="tf_keras")
def test_each_of_them_gives_the_old_numbers(tmp_path):
    flavours.run("-m", "lambdas.writing", tmp_path, "--calls", flavour="tf_keras")
    assert_predicts(kerchive.load(tmp_path / "calls.h5"), dict(np.load(tmp_path / "calls.npz")))
