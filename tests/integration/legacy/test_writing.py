"""Other tools' formats, each checked with its own reader, and read back by us."""

import io
import json
import os
import uuid
import warnings
import zipfile

import numpy as np
import pytest
import safetensors.numpy

import flavours
import kerchive
from zoo.base import IS_KERAS3, X, Y, assert_same, compiled, functional, keras, layers, values

INTO = None if IS_KERAS3 else "tf_keras"


def network():
    return compiled(
        functional(layers.Dense(3, name="body"), layers.BatchNormalization(), layers.Dense(2))
    )


@pytest.fixture(scope="module")
def model():
    trained = network()
    trained.train_on_batch(X, Y)
    return trained


def everything(model):
    return values([*model.weights, *model.optimizer.variables])


def test_keras_archives_and_weights_files_are_stock_ones(model, tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", kerchive.FormatWarning)
        assert kerchive.save(model, tmp_path / "a.keras").notes == ()
        kerchive.save_async(model, tmp_path / "a.weights.h5").result()
    assert sorted(os.listdir(tmp_path)) == ["a.keras", "a.weights.h5"]
    assert_same(everything(keras.models.load_model(tmp_path / "a.keras")), everything(model))
    assert_same(everything(kerchive.load(tmp_path / "a.keras", into=INTO)), everything(model))
    stock, ours = network(), network()
    stock.load_weights(str(tmp_path / "a.weights.h5"))
    assert_same(values(stock.weights), values(model.weights))
    kerchive.restore(ours, tmp_path / "a.weights.h5")
    assert_same(everything(ours), everything(model))


def test_safetensors_has_the_weights_and_says_what_it_lacks(model, tmp_path):
    with pytest.warns(kerchive.FormatWarning, match="does not hold: optimizer, state=") as caught:
        report = kerchive.save(model, tmp_path / "a.safetensors", state={"epoch": 1})
    (ours,) = (found for found in caught if found.category is kerchive.FormatWarning)
    assert report.notes[0] in str(ours.message)
    found = safetensors.numpy.load_file(tmp_path / "a.safetensors")
    assert len(found) == len(model.weights)
    assert_same([found["body/kernel"]], values(model.weights[:1]))
    kerchive.restore(fresh := network(), tmp_path / "a.safetensors")
    assert_same(values(fresh.weights), values(model.weights))


@pytest.mark.only("jax")
def test_safetensors_keeps_each_tensor_aligned_beside_8_bit_floats(tmp_path):
    class Mixed(layers.Layer):
        def call(self, x):
            return x

        def build(self, input_shape):
            for dtype in ("float8_e4m3fn", "float16", "float32"):
                self.add_weight(shape=(3,), dtype=dtype, initializer="ones", name=dtype)

    kerchive.save(keras.Sequential([keras.Input((1,)), Mixed()]), tmp_path / "a.safetensors")
    raw = (tmp_path / "a.safetensors").read_bytes()
    header = json.loads(raw[8 : 8 + int.from_bytes(raw[:8], "little")])
    del header["__metadata__"]
    starts = {info["dtype"]: info["data_offsets"][0] for info in header.values()}
    assert starts == {"F32": 0, "F16": 12, "F8_E4M3": 18}


@pytest.mark.only("torch")
def test_the_format_can_be_named_on_any_store_and_is_recognised_by_content(model):
    url, stream = f"memory://{uuid.uuid4()}/model.h5", io.BytesIO()
    for target in (url, stream):
        kerchive.save(model, target, format="keras")
        assert_same(everything(kerchive.load(target)), everything(model))
    assert stream.getvalue().startswith(b"PK")
    assert kerchive.open(url).format_version == 0
    with pytest.raises(kerchive.ExistsError):
        kerchive.save(model, url, format="keras", overwrite=False)
    kerchive.save(model, f"{url}.keras", format="kerchive")
    assert kerchive.open(f"{url}.keras").format_version == 3


@pytest.mark.only("torch")
def test_state_that_stock_keras_drops_is_named(tmp_path):
    model = functional(
        dense := layers.Dense(4, name="body"), layers.Dropout(0.5, seed=1, name="drop")
    )
    dense.enable_lora(2)
    dense.lora_kernel_b.assign(np.ones((2, 4), "float32"))
    with pytest.warns(kerchive.FormatWarning, match=r"LoRA adapters of body.*drop/seed_generator"):
        kerchive.save(model, tmp_path / "a.keras")
    found = kerchive.load(tmp_path / "a.keras").predict_on_batch(X)
    np.testing.assert_allclose(found, model.predict_on_batch(X), atol=1e-5)


@keras.saving.register_keras_serializable("tests")
class Tower(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.blocks = [layers.Dense(3), layers.LSTM(2), layers.Dense(2)]
        self.gate = self.add_weight(shape=(), name="gate")

    def call(self, x):
        return self.gate * self.blocks[2](self.blocks[1](self.blocks[0](x)[..., None]))


@pytest.mark.only("torch")
def test_stock_files_of_a_subclass_in_shards_unzipped_and_classic(tmp_path):
    (model := compiled(Tower())).train_on_batch(X, Y)
    model.save(tmp_path / "a.keras")
    model.save(tmp_path / "unzipped", zipped=False)
    for name in ("a.keras", "unzipped"):
        assert_same(everything(kerchive.load(tmp_path / name)), everything(model))
    model.save_weights(tmp_path / "a.weights.json", max_shard_size=2e-7)
    assert len(list(tmp_path.glob("a_*.weights.h5"))) > 1
    (fresh := compiled(Tower()))(X)
    kerchive.restore(fresh, tmp_path / "a.weights.json")
    assert_same(everything(fresh), everything(model))


@pytest.mark.only("tensorflow", "tf_keras")
def test_a_vocabulary_comes_out_of_a_keras_archive(tmp_path):
    texts = np.array([["a b c"], ["b c d"], ["c é"]], object)
    (words := layers.TextVectorization(output_mode="tf_idf")).adapt(texts)
    model = functional(words, layers.Dense(2), shape=(1,), dtype="string")
    model.save(tmp_path / "a.keras")
    loaded = kerchive.load(tmp_path / "a.keras", into=INTO)
    assert loaded.layers[1].get_vocabulary() == words.get_vocabulary()
    assert_same(values([loaded(texts)]), values([model(texts)]))


@pytest.mark.only(*set(flavours.ALL) - {"torch"})
@pytest.mark.filterwarnings("ignore::kerchive.FormatWarning")
def test_a_saved_model_serves_and_replaces_only_its_like(model, tmp_path):
    import tensorflow as tf

    (tmp_path / "1" / "variables").mkdir(parents=True)
    (tmp_path / "1" / "variables" / "stale").touch()
    kerchive.save(model, tmp_path / "1", format="saved_model")
    assert os.listdir(tmp_path) == ["1"] and not (tmp_path / "1" / "variables" / "stale").exists()
    (served,) = (
        tf.saved_model.load(str(tmp_path / "1"))
        .signatures["serving_default"](tf.constant(X))
        .values()
    )
    np.testing.assert_allclose(served, model.predict_on_batch(X), atol=1e-6)
    if not IS_KERAS3:
        kerchive.save(model, url := f"memory://{uuid.uuid4()}/1", format="saved_model")
        assert_same(values(kerchive.load(url, run_code=True).weights), values(model.weights))
        with pytest.raises(kerchive.StoreError, match="other folders"):
            kerchive.save(model, tmp_path, format="saved_model")


@pytest.mark.only("torch")
def test_a_torch_module_in_a_stock_archive_gets_its_tensors_by_name(tmp_path):
    import torch

    module = torch.nn.Sequential()
    for name in ("hidden", "norm", "head"):
        module.add_module(
            name, torch.nn.BatchNorm1d(4) if name == "norm" else torch.nn.Linear(4, 4)
        )
    module(torch.from_numpy(X))
    functional(layers.TorchModuleWrapper(module, output_shape=(None, 4))).save(tmp_path / "a.keras")
    stored = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    model = kerchive.load(tmp_path / "a.keras", run_code=True)
    torch.testing.assert_close(model.layers[1].module.state_dict(), stored, rtol=0, atol=0)
    for tensor in model.layers[1].module.state_dict().values():
        tensor.zero_()
    kerchive.restore(model, tmp_path / "a.keras")
    torch.testing.assert_close(model.layers[1].module.state_dict(), stored, rtol=0, atol=0)


@pytest.mark.parametrize("weights", ["a.weights.h5", "a.safetensors", "a.h5"])
@pytest.mark.filterwarnings("ignore::kerchive.FormatWarning")
@pytest.mark.only("torch", "tf_keras")
def test_json_of_this_keras_loads_with_weights_of_any_format(model, tmp_path, weights):
    (tmp_path / "a.json").write_text(model.to_json())
    kerchive.save(model, tmp_path / weights)
    loaded = kerchive.load(tmp_path / "a.json", weights=tmp_path / weights, into=INTO)
    assert_same(values(loaded.weights), values(model.weights))


@pytest.mark.only("torch", "tf_keras")
def test_a_file_of_this_keras_loads_without_its_authors_loss(tmp_path):
    def authors_loss(wanted, found):
        return (wanted - found) ** 2

    (model := compiled(functional(layers.Dense(2)), loss=authors_loss)).train_on_batch(X, Y)
    model.save(tmp_path / "a.keras")
    with pytest.warns(UserWarning, match="The loss authors_loss"):
        loaded = kerchive.load(tmp_path / "a.keras", into=INTO)
    assert_same(everything(loaded), everything(model))
    with pytest.raises(Exception, match=r"custom_objects=\{'authors_loss'"):
        loaded.train_on_batch(X, Y)


@pytest.mark.only("tf_keras")
def test_the_advice_for_a_tensorflow_checkpoint_works(model, tmp_path):
    model.save_weights(prefix := str(tmp_path / "a"))
    for file in tmp_path.glob("a.*"):
        file.rename(tmp_path / file.name.replace("a.", "a.h5.", 1))
    with pytest.raises(kerchive.UsageError, match=r"weights alone.*restore\(\)"):
        kerchive.load(f"{prefix}.h5")
    kerchive.restore(fresh := network(), f"{prefix}.h5")
    assert_same(values(fresh.weights), values(model.weights))


@keras.saving.register_keras_serializable("tests")
class Deep(layers.Dense):
    def __init__(self, units, layers=3, **options):
        super().__init__(units, **options)
        self.depth = layers

    def get_config(self):
        return super().get_config() | {"layers": self.depth}


@pytest.mark.only("torch", "tf_keras")
def test_a_layer_that_a_sub_model_shares_comes_back_as_one(tmp_path):
    shared = Deep(4)
    model = functional(keras.Sequential([keras.Input((4,)), shared]), functional(shared), shared)
    model.save(tmp_path / "a.keras")
    assert_same(
        values(kerchive.load(tmp_path / "a.keras", into=INTO).weights), values(model.weights)
    )


@pytest.mark.only("tensorflow")
def test_an_unzipped_archive_keeps_the_vocabulary_among_its_assets(tmp_path):
    (words := layers.TextVectorization(output_sequence_length=3)).adapt(["a b c", "d e"])
    keras.Sequential([keras.Input((), dtype="string"), words]).save(tmp_path / "m.keras")
    zipfile.ZipFile(tmp_path / "m.keras").extractall(tmp_path / "folder")
    assert kerchive.load(tmp_path / "folder").layers[0].get_vocabulary() == words.get_vocabulary()


@pytest.mark.only("tf_keras")
def test_a_saved_model_leaves_the_other_files_in_its_folder(tmp_path):
    others = [tmp_path / name for name in ("frozen.pb", "assets/labels.txt", "assets.extra/warmup")]
    for file in others:
        file.parent.mkdir(exist_ok=True)
        file.write_text(file.name)
    for model in (functional(layers.Dense(units)) for units in (1, 2)):
        kerchive.save(model, tmp_path, format="saved_model")
    assert [file.read_text() for file in others] == [file.name for file in others]
    assert_same(values(kerchive.load(tmp_path, run_code=True).weights), values(model.weights))


@pytest.mark.only("tf_keras")
def test_a_keras_file_of_layers_with_generators_loads(tmp_path, monkeypatch):
    monkeypatch.setattr(keras.src.backend, "_USE_GENERATOR_FOR_RNG", True)
    model = functional(layers.Dense(2), layers.Dropout(0.5), layers.GaussianNoise(1.0))
    model.save(tmp_path / "m.keras")
    copy = kerchive.load(tmp_path / "m.keras", into="tf_keras")
    np.testing.assert_array_equal(copy.predict_on_batch(X), model.predict_on_batch(X))


@pytest.mark.once("torch")
def test_a_keras_file_with_a_long_list_in_its_config_loads(tmp_path):
    mean = np.linspace(0, 1, 70_000)
    layer = layers.Normalization(mean=mean, variance=np.ones_like(mean))
    kerchive.save(model := functional(layer, shape=mean.shape), tmp_path / "m.keras")
    x = np.ones((1, len(mean)), "float32")
    found = kerchive.load(tmp_path / "m.keras").predict_on_batch(x)
    np.testing.assert_array_equal(found, model.predict_on_batch(x))
