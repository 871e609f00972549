"""Old habits that Keras 3 has not kept, against the results of tf_keras."""

import json
import warnings

import numpy as np
import pytest

import flavours
import kerchive
from cli.terminal import as_json, kerchive_
from legacy.references import assert_close, assert_predicts, assert_trains_on
from zoo.base import FLAVOUR, keras, layers

pytestmark = [
    pytest.mark.only(*flavours.KERAS3),
    pytest.mark.thorough("torch", "tensorflow"),
    pytest.mark.also_needs(flavour="tf_keras"),
]
FILES = [
    *("penalty_per_step.h5", "shared.h5", "shared_zip.keras"),
    *("masks.h5", "letters.h5", "attention_of_2_8.h5", "softmax_of_2_3.h5", "training_of_2_9.h5"),
    *("bidirectional_of_2_2.h5", "signals.h5", "aliases.h5", "no_width.h5"),
    *("no_shape_image.h5", "no_shape_text.h5", "no_shape_steps.h5", "branches.keras"),
    *("decoder_of_2_2.h5", "relu_of_2_3.h5", "activations.h5", "activations_zip.keras"),
    *("mask_none.h5", "crops.h5", "crop_of_2_6.h5"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    found = tmp_path_factory.mktemp("quirks")
    flavours.run("-m", "legacy.quirks", found, flavour="tf_keras")
    return found


def recorded_for(file):
    return dict(np.load(file.with_name(f"{file.name.partition('.')[0]}.npz")))


def assert_as_recorded(model, file):
    assert_predicts(model, recorded := recorded_for(file))
    if "t0" in recorded:
        assert_close(model.test_on_batch(recorded["x0"], recorded["t0"]), recorded["loss"], "loss")
        assert_trains_on(model, recorded)


@pytest.mark.parametrize("name", FILES)
def test_it_gives_its_old_numbers(folder, name):
    assert_as_recorded(kerchive.load(folder / name), folder / name)


@pytest.mark.filterwarnings("ignore::kerchive.FormatWarning")
def test_its_copies_give_them_in_a_fresh_process(folder, tmp_path):
    copies = []
    for number, name in enumerate(FILES):
        model = kerchive.load(folder / name)
        np.savez(tmp_path / f"{number}.npz", **recorded_for(folder / name))
        endings = ["h5", "keras"]
        for ending in endings if flavours.IS_THOROUGH else [endings[number % 2]]:
            kerchive.save(model, copy := tmp_path / f"{number}.{ending}", durable=False)
            assert not kerchive.open(copy).needs_trust, name
            copies.append(copy)
    options = ["--with-tensorflow"] if FLAVOUR == "tensorflow" else []
    assert len(flavours.run("-m", "legacy.references", *options, *copies).split()) == len(copies)


def test_a_stock_archive_says_that_it_needs_the_stand_ins(folder, tmp_path):
    with pytest.warns(kerchive.FormatWarning, match="Stock Keras cannot open.*Keras2LSTM"):
        kerchive.save(kerchive.load(folder / "masks.h5"), tmp_path / "masks.keras")
    with pytest.warns(kerchive.FormatWarning, match="Stock Keras cannot open.*MeanOverAllSteps"):
        kerchive.save(kerchive.load(folder / "training_of_2_9.h5"), tmp_path / "loss.keras")
    assert kerchive.save(kerchive.load(folder / "aliases.h5"), tmp_path / "a.keras").notes == ()


@pytest.mark.parametrize(
    "name", ["backend.h5", "lambda_with_mask.h5", "lambda_of_2_2.h5", "in_place.h5", "reshaped.h5"]
)
def test_a_lambda_has_its_old_backend_and_masks(folder, name, path):
    assert_as_recorded(model := kerchive.load(folder / name, run_code=True), folder / name)
    kerchive.save(model, path, code=True)
    assert_as_recorded(kerchive.load(path, run_code=True), folder / name)


def test_a_lambda_keeps_its_old_backend_in_a_stock_archive(folder, tmp_path):
    kerchive.save(kerchive.load(folder / "old_k.h5", run_code=True), copy := tmp_path / "a.keras")
    assert_as_recorded(kerchive.load(copy, run_code=True), folder / "old_k.h5")


@pytest.mark.parametrize("name", ["namesakes.h5", "namesakes_zip.keras"])
def test_the_authors_function_is_not_taken_for_keras_3s_of_that_name(folder, name):
    own = {
        "dice": lambda t, y: keras.ops.mean(keras.ops.abs(t - y), -1),
        "hard_swish": lambda x: 2 * x,
    }
    assert_as_recorded(kerchive.load(folder / name, custom_objects=own), folder / name)
    with pytest.raises(kerchive.TrustError, match=r'custom_objects=\{"hard_swish": hard_swish\}'):
        kerchive.load(folder / name)
    with pytest.warns(UserWarning, match="The loss dice .* can only predict"):
        model = kerchive.load(folder / name, custom_objects={"hard_swish": own["hard_swish"]})
    assert_predicts(model, recorded := recorded_for(folder / name))
    with pytest.raises(kerchive.RebuildError, match="without its loss, dice"):
        model.test_on_batch(recorded["x0"], recorded["t0"])


def test_an_old_random_crop_trains_on_every_part_of_an_image(folder):
    crop = kerchive.load(folder / "crops.h5").layers[1]
    image = np.arange(20, dtype="float32").reshape(1, 4, 5, 1)
    found = {keras.ops.convert_to_numpy(crop(image, training=True)).tobytes() for _ in range(40)}
    assert found == {image[:, :, :4].tobytes(), image[:, :, 1:].tobytes()}


def test_a_graph_of_the_authors_class_needs_that_class(folder, path):
    class Doubling(keras.Model):
        def __init__(self, inputs, outputs, name=None, trainable=True):
            super().__init__(inputs, outputs, name=name, trainable=trainable)
            self.factor = 2

        def call(self, x):
            return self.factor * super().call(x)

    file, recorded = folder / "doubling.h5", recorded_for(folder / "doubling.h5")
    with pytest.raises(kerchive.TrustError, match=r'"Doubling": Doubling.*"Doubling": keras.Model'):
        kerchive.load(file)
    kerchive.save(model := kerchive.load(file, custom_objects=[Doubling]), path)
    for copy in model, kerchive.load(path, custom_objects=[Doubling]):
        assert_predicts(copy, recorded)
    plain = kerchive.load(file, custom_objects={"Doubling": keras.Model})
    assert_close(2 * plain.predict_on_batch(recorded["x0"]), recorded["y0"])


def test_weights_from_a_model_with_other_settings_warn(tmp_path):
    def model(activation):
        inner = keras.Sequential([layers.Dense(2, activation)])
        return keras.Sequential([keras.Input((3, 4)), layers.TimeDistributed(inner)])

    (tmp_path / "a.json").write_text(model("relu").to_json())
    model("tanh").save(tmp_path / "b.keras")
    with pytest.warns(UserWarning, match="other settings.*activation"):
        kerchive.load(tmp_path / "a.json", weights=tmp_path / "b.keras")


def test_a_lambda_draws_anew_each_time(folder):
    model, x = kerchive.load(folder / "sampling.h5", run_code=True), np.zeros((2, 3, 4), "float32")
    first, second = model.predict_on_batch(x), model.predict_on_batch(x)
    assert np.abs(first - 5).max() < 0.1 and (first != second).any()


def test_backend_functions_without_stand_ins_are_named(folder):
    with pytest.raises(
        kerchive.RebuildError, match=r"(?s)K\.foldl.*K\.print_tensor.*custom_objects"
    ):
        kerchive.load(folder / "folding.h5", run_code=True)


def own_loss(wanted, found):
    return 3 * (wanted - found) ** 2


class OwnLoss(keras.losses.Loss):
    def __init__(self, factor, name=None, reduction=None):
        super().__init__(name)
        self.factor = factor

    def call(self, wanted, found):
        return self.factor * (wanted - found) ** 2

    def get_config(self):
        return {"factor": self.factor}


@pytest.mark.parametrize(
    ("name", "loss"), [("own_loss.h5", own_loss), ("own_loss_class.keras", OwnLoss)]
)
def test_without_its_authors_loss_a_model_predicts_and_keeps_its_optimizer(
    folder, name, loss, path
):
    file, recorded = folder / name, recorded_for(folder / name)
    with pytest.warns(UserWarning, match=f"The loss {loss.__name__} .* custom_objects="):
        model = kerchive.load(file)
    assert_predicts(model, recorded)
    kerchive.save(model, path)
    with pytest.raises(kerchive.KerchiveError, match=f"custom_objects={{'{loss.__name__}'"):
        model.train_on_batch(recorded["x0"], recorded["t0"])
    # Each way out that the error names.
    model.compile(model.optimizer, own_loss)
    assert_as_recorded(model, file)
    for source in file, path:
        assert_as_recorded(kerchive.load(source, custom_objects=[loss]), file)


@pytest.mark.parametrize(
    "weights",
    ["branches_classic.h5", "branches_renamed.h5", "branches.weights.h5", "branches.keras"],
)
def test_json_loads_with_its_weights(folder, weights):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*weights are random")
        model = kerchive.load(folder / "branches.json", weights=folder / weights)
    assert_as_recorded(model, folder / "branches")


@pytest.mark.parametrize(
    "weights",
    ["branches_classic.h5", "branches_renamed.h5", "branches.weights.h5", "branches.keras"],
)
def test_json_alone_warns_and_can_be_restored(folder, weights):
    with pytest.warns(UserWarning, match="weights are random"):
        model = kerchive.load(folder / "branches.json")
    assert np.abs(model.get_weights()[0]).max() > 0
    assert kerchive.restore(model, folder / weights).other_settings == ()
    assert_as_recorded(model, folder / "branches")


def test_weights_that_keras_3_wrote_go_by_its_own_order(folder, tmp_path):
    model = kerchive.load(folder / "branches.keras")
    stored = [
        entry["name"]
        for entry in json.loads((folder / "branches.json").read_text())["config"]["layers"]
    ]
    dense = [layer.name for layer in model.layers if isinstance(layer, layers.Dense)]
    assert dense != [name for name in stored if name in dense]
    model.save_weights(tmp_path / "a.weights.h5")
    again = kerchive.load(folder / "branches.json", weights=tmp_path / "a.weights.h5")
    assert_as_recorded(again, folder / "branches")


def test_json_as_people_wrote_it(folder, tmp_path):
    config = json.loads((folder / "branches.json").read_text())
    del config["keras_version"]
    (tmp_path / "twice.json").write_text(json.dumps(json.dumps(config)), "utf-8-sig")
    model = kerchive.load(tmp_path / "twice.json", weights=folder / "branches_classic.h5")
    assert_as_recorded(model, folder / "branches")


def test_half_of_a_pair_says_what_is_lacking(folder):
    with pytest.raises(kerchive.UsageError, match=r'load\("model.json", weights='):
        kerchive.load(folder / "branches_classic.h5")
    model = kerchive.load(folder / "branches.keras")
    with pytest.raises(kerchive.UsageError, match="architecture alone"):
        kerchive.restore(model, folder / "branches.json")
    with pytest.raises(kerchive.MismatchError):
        kerchive.load(folder / "branches.json", weights=folder / "aliases.h5")


def test_the_command_line_takes_a_pair(folder, path):
    architecture, weights = folder / "branches.json", ("--weights", folder / "branches_classic.h5")
    assert "--weights" in kerchive_("inspect", architecture).stdout
    found = as_json("inspect", architecture, *weights)
    assert sum(len(layer["tensors"]) for layer in found["layers"]) == len(found["tensors"]) == 8
    assert "outputs are the same" in kerchive_("convert", architecture, path, *weights).stdout
    assert_as_recorded(kerchive.load(path), folder / "branches")


def test_restore_names_the_settings_that_differ(folder):
    def tagger(**options):
        both = layers.Bidirectional(layers.GRU(2, return_sequences=True, **options), name="both")
        first = [keras.Input((5,)), layers.Embedding(6, 3, mask_zero=not options, name="words")]
        return keras.Sequential(
            [*first, both, layers.TimeDistributed(layers.Dense(2), name="each"), layers.LSTM(2)]
        )

    file = folder / "no_shape_text.h5"
    with pytest.warns(UserWarning, match="other settings.*both/layer/recurrent_activation"):
        report = kerchive.restore(tagger(recurrent_activation="hard_sigmoid"), file)
    masks = {"both/compute_mask", "each/compute_mask"}
    assert set(report.other_settings) == {
        "words/mask_zero",
        "both/layer/recurrent_activation",
        *masks,
    }
    with pytest.warns(UserWarning, match="other settings"):
        assert set(kerchive.restore(tagger(), file).other_settings) == masks


@pytest.mark.parametrize("name", FILES)
def test_a_model_has_the_settings_of_its_own_file(folder, name):
    assert kerchive.restore(kerchive.load(folder / name), folder / name).other_settings == ()


@pytest.mark.parametrize("name", ["saved", "saved_legacy"])
def test_a_saved_model_moves_to_keras_3(folder, name):
    for options in {}, {"run_code": True, "into": "keras3"}:
        model = kerchive.load(folder / name, **options)
        assert isinstance(model, keras.Model)
        assert_as_recorded(model, folder / name)


def test_tf_keras_runs_a_subclassed_saved_model_without_its_class(folder):
    with pytest.raises(kerchive.TrustError, match="custom_objects="):
        kerchive.load(folder / "saved_subclass", run_code=True, into="keras3")
    model = kerchive.load(folder / "saved_subclass", run_code=True)
    assert model(np.ones((1, 3), "float32")).numpy().tolist() == [[2, 2, 2]]
