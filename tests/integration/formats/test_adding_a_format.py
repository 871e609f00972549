"""The recipe in docs/architecture.md gives a format that every call knows."""

import json
import re

import numpy as np
import pytest
from click.testing import CliRunner

import kerchive
from kerchive import registry
from kerchive.cli.app import app
from places import ROOT
from zoo.base import X, Y, assert_same, compiled, functional, keras, layers, mlp, values

pytestmark = pytest.mark.only("torch")


@pytest.fixture(autouse=True)
def _npz(monkeypatch):
    page = (ROOT / "docs" / "architecture.md").read_text()
    names = {}
    exec(re.search(r"(?s)## Adding a format.*?```py\n(.*?)```", page)[1], names)
    monkeypatch.setattr(registry, "FORMATS", [names["Npz"](), *registry.FORMATS])


def test_the_weights_come_back_and_a_save_names_what_is_lost(tmp_path, path):
    kerchive.save(model := compiled(mlp()), path)
    other = kerchive.load(path, compile=False)
    model.train_on_batch(X, Y)
    with pytest.warns(kerchive.FormatWarning, match='"npz" does not hold: optimizer'):
        kerchive.save_async(model, tmp_path / "model.npz").result()
    assert len(np.load(tmp_path / "model.npz")) == len(model.weights)
    kerchive.restore(other, tmp_path / "model.npz")
    assert_same(values(other.weights), values(model.weights))


def test_the_command_line_converts_to_it_and_inspects_it(tmp_path, path):
    kerchive.save(mlp(), path)
    target = str(tmp_path / "model.npz")
    assert CliRunner().invoke(app, ["convert", str(path), target]).exit_code == 0
    shown = json.loads(CliRunner().invoke(app, ["inspect", "--json", target]).stdout)
    assert (shown["format"], len(shown["tensors"])) == ("npz", 4)


def test_a_damaged_file_is_refused_and_keras_archives_still_open(tmp_path):
    for name in ("model.npz", "model.keras"):
        kerchive.save(mlp(), tmp_path / name)
    assert kerchive.open(tmp_path / "model.keras").format == "Keras archive"
    (tmp_path / "model.npz").write_bytes((tmp_path / "model.npz").read_bytes()[:-30])
    with pytest.raises(kerchive.CorruptError, match="truncated or damaged"):
        kerchive.verify(tmp_path / "model.npz")


def test_other_generated_names_are_a_mismatch_without_links(tmp_path):
    kerchive.save(mlp(), tmp_path / "model.npz")
    with pytest.raises(kerchive.MismatchError, match="8 of 8 tensors"):
        kerchive.restore(mlp(), tmp_path / "model.npz")


def test_another_byte_order_converts_to_the_same_values(tmp_path):
    np.savez(tmp_path / "big.npz", bias=np.array([0.5, 2], ">f4"))
    files = [str(tmp_path / name) for name in ("big.npz", "model.safetensors")]
    assert CliRunner().invoke(app, ["convert", *files]).exit_code == 0
    assert kerchive.open(files[1]).tensors["bias"].tolist() == [0.5, 2]


def test_types_that_the_format_or_a_model_cannot_hold_are_refused(tmp_path):
    with pytest.raises(kerchive.UnsavableError, match="no bfloat16"):
        kerchive.save(functional(layers.Dense(2, dtype="bfloat16")), tmp_path / "model.npz")
    np.savez(tmp_path / "words.npz", words=np.array(["a"]))
    with pytest.raises(kerchive.FormatError, match="words is of type <U1"):
        kerchive.open(tmp_path / "words.npz")


def test_the_models_own_sharing_does_not_redirect_the_files_paths(tmp_path):
    class Tied(keras.Model):
        def __init__(self):
            super().__init__()
            self.enc = self.dec = layers.Dense(1, use_bias=False)

        def call(self, x):
            return self.dec(x)

    (model := Tied())(np.ones((1, 1)))
    one = np.ones((1, 1), "float32")
    np.savez(tmp_path / "model.npz", **{"enc/kernel": one, "dec/kernel": 2 * one})
    kerchive.restore(model, tmp_path / "model.npz", only="dec", rename={"dec": "enc"})
    assert model.get_weights()[0].item() == 2


def test_generated_names_that_match_in_part_fill_nothing(tmp_path):
    first, second, third = (layers.Dense(4) for _ in range(3))
    kerchive.save(functional(first, second), tmp_path / "model.npz")
    with pytest.raises(kerchive.MismatchError, match="Nothing in it fits"):
        kerchive.restore(functional(second, third), tmp_path / "model.npz", strict=False)
