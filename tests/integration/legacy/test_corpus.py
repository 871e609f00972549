"""Real files, from Keras 1.1 on. KERCHIVE_CORPUS names a folder of other people's."""

import json
import os
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import flavours
import kerchive
from legacy.references import assert_predicts, assert_trains_on, with_references
from places import OLD_FILES
from zoo.base import FLAVOUR, assert_same, compiled, functional, keras, layers, values

CORPUS = Path(os.environ["KERCHIVE_CORPUS"]) if os.environ.get("KERCHIVE_CORPUS") else None
FILES = with_references(OLD_FILES) + (with_references(CORPUS) if CORPUS else [])
INTO = "tf_keras" if FLAVOUR == "tf_keras" else None
needs_corpus = pytest.mark.skipif(CORPUS is None, reason="KERCHIVE_CORPUS is not set")


def recorded_for(file):
    return dict(np.load(file.with_suffix(".npz")))


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
@pytest.mark.thorough("tensorflow", "torch")
def test_it_predicts_and_trains_on_as_it_did(file):
    model, recorded = kerchive.load(file, into=INTO), recorded_for(file)
    assert_predicts(model, recorded)
    if "t0" in recorded and model.get_compile_config():
        assert_trains_on(model, recorded)


@pytest.mark.only("jax")
def test_old_files_and_their_copies_in_our_format_load_without_tensorflow(tmp_path):
    files = [file for file in FILES if file.stat().st_size < 200_000]
    for file in files:
        kerchive.save(kerchive.load(file), tmp_path / file.stem, durable=False)
        (tmp_path / f"{file.stem}.npz").symlink_to(file.with_suffix(".npz").resolve())
        assert not kerchive.open(tmp_path / file.stem).needs_trust
    both = files + [tmp_path / file.stem for file in files]
    assert flavours.run("-m", "legacy.references", *both).split() == [file.name for file in both]


@pytest.mark.parametrize("name", ["tf28_split_optimizer.h5", "tf28_split_optimizer_groups.h5"])
@pytest.mark.parametrize("alone", [False, True])
def test_an_optimizer_in_a_file_of_its_own(name, alone):
    model = compiled(kerchive.load(OLD_FILES / "tf28_split.h5", into=INTO))
    kerchive.restore(model.optimizer if alone else model, OLD_FILES / name)
    assert_trains_on(model, recorded_for(OLD_FILES / "tf28_split.h5"))
    with pytest.raises(kerchive.MismatchError, match="stored a Adam"):
        kerchive.restore(keras.optimizers.SGD(), OLD_FILES / name)


@pytest.mark.parametrize("name", ["tf20_adam.h5", "tf215_adam.h5", "tf215_adam_zip.keras"])
def test_a_whole_model_restores_into_one_made_in_code(name):
    model = functional(layers.Dense(5, "tanh"), layers.Dense(2))
    kerchive.restore(compiled(model, keras.optimizers.Adam(0.01)), OLD_FILES / name)
    assert_trains_on(model, recorded_for(OLD_FILES / name))

    other = functional(layers.Dense(5, "tanh"), layers.Dense(3, name="head"))
    before = values(other.weights)
    with pytest.raises(kerchive.MismatchError, match=r"head/kernel +stored \(5, 2\)"):
        kerchive.restore(other, OLD_FILES / name)
    assert_same(values(other.weights), before)
    assert len(kerchive.restore(other, OLD_FILES / name, strict=False).restored) == 2


@pytest.mark.only("torch")
@pytest.mark.parametrize(("version", "second"), [("2.13.1", "dense_2"), ("2.14.0", "dense_1")])
def test_the_archives_of_2_13_and_2_14_count_layers_in_their_own_ways(version, second, tmp_path):
    original, folder = OLD_FILES / "tf215_adam_zip.keras", tmp_path / "unzipped"
    shutil.unpack_archive(original, folder, "zip")
    (folder / "metadata.json").write_text(json.dumps({"keras_version": version}))
    with h5py.File(weights := folder / "model.weights.h5", "r+") as file:
        file.move("layers/dense_1", f"layers/{second}")
        file.move("layers", "_layer_checkpoint_dependencies")
    assert_predicts(kerchive.load(folder), recorded_for(original))
    # The weights alone do not say which release wrote them.
    model = functional(layers.Dense(5, "tanh"), layers.Dense(2))
    kerchive.restore(compiled(model, keras.optimizers.Adam(0.01)), weights)
    assert_trains_on(model, recorded_for(original))


def test_weights_that_were_partly_frozen_restore_into_a_model_that_is_not():
    file = OLD_FILES / "tf28_partly_frozen_nested.h5"
    model = functional(functional(*(layers.Dense(4, "tanh") for _ in range(3))), layers.Dense(2))
    kerchive.restore(model, file)
    assert_predicts(model, recorded_for(file))


@needs_corpus
@pytest.mark.only("torch")
def test_the_files_without_references():
    for name in ("k1_bilstm.h5", "k1_embed_conv1d.h5", "k1_lstm_tddense.h5", "k202_name_lstm.h5"):
        model = kerchive.load(CORPUS / name)
        x = np.ones([size or 2 for size in model.inputs[0].shape], "float32")
        assert np.isfinite(model.train_on_batch(x, model.predict_on_batch(x))).all()
    with h5py.File(CORPUS / "k3100_transformer.h5") as file:
        kernel = file["model_weights/dense_36/dense_36/kernel"][()]
    old, new = (kerchive.load(CORPUS / f"k3100_transformer{end}") for end in (".h5", "_zip.keras"))
    assert_same(values([old.get_layer("dense_36").kernel]), [kernel])
    assert int(old.optimizer.iterations) > 0
    for model, name in (new, "k3100_transformer_zip.keras"), (None, "k333_mlp.keras"):
        model, stock = model or kerchive.load(CORPUS / name), keras.models.load_model(CORPUS / name)
        for part in (lambda m: m.weights, lambda m: m.optimizer.variables):
            assert_same(values(part(model)), values(part(stock)))


@needs_corpus
@pytest.mark.only("torch")
def test_foreign_bytecode_is_translated_and_its_function_can_be_given():
    model = kerchive.load(CORPUS / "k209_lambda.h5")
    found = {x.name: x.function(2.0) for x in model.layers if isinstance(x, layers.Lambda)}
    assert sorted(found.values()) == [4, 6]
    model = kerchive.load(
        CORPUS / "k209_lambda.h5", custom_objects=dict.fromkeys(found, lambda x: 0 * x)
    )
    assert any(isinstance(layer, layers.Lambda) for layer in model.layers)
    with pytest.raises(kerchive.UsageError, match="weights alone"):
        kerchive.load(CORPUS / "w_k1_cnn.h5")


@pytest.mark.only("torch")
@pytest.mark.parametrize("found", [{"config": {}}, {"class_name": "Adam"}, {"class_name": 7}, []])
def test_a_garbled_optimizer_config_fails_a_load_but_not_a_restore(path, found):
    shutil.copyfile(original := OLD_FILES / "tf215_adam.h5", path)
    with h5py.File(path, "r+") as file:
        file.attrs["training_config"] = json.dumps({"optimizer_config": found} if found else [1])
    with pytest.raises(kerchive.FormatError, match="not one that Keras writes"):
        kerchive.load(path)
    model = functional(layers.Dense(5, "tanh"), layers.Dense(2))
    kerchive.restore(compiled(model, keras.optimizers.Adam(0.01)), path)
    assert_trains_on(model, recorded_for(original))


@pytest.mark.only("torch")
@pytest.mark.parametrize("file", [f for f in FILES if f.suffix != ".keras"], ids=lambda f: f.name)
def test_its_json_and_its_weights_predict_alike(file, tmp_path):
    architecture, weights = tmp_path / "model.json", tmp_path / "weights.h5"
    with h5py.File(file) as whole, h5py.File(weights, "w") as alone:
        config, version = json.loads(whole.attrs["model_config"]), whole.attrs["keras_version"]
        version = version.decode() if isinstance(version, bytes) else version
        architecture.write_text(json.dumps(config | {"keras_version": version}))
        alone.attrs.update(whole["model_weights"].attrs)
        for name in whole["model_weights"]:
            whole.copy(f"model_weights/{name}", alone)
    assert_predicts(kerchive.load(architecture, weights=weights), recorded_for(file))
    with pytest.warns(UserWarning, match="weights are random"):
        model = kerchive.load(architecture)
    kerchive.restore(model, weights)
    assert_predicts(model, recorded_for(file))
