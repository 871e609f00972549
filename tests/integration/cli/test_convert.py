"""convert. Most cases call its entry point in this process, as importing Keras is slow."""

import gc
import sys
import uuid
import warnings

import numpy as np
import pytest
import safetensors.numpy

import kerchive
import kerchive.cli
from cli.terminal import as_json
from legacy.references import assert_predicts
from places import OLD_FILES
from zoo.base import X, Y, assert_same, compiled, functional, keras, layers, values

ONE = pytest.mark.only("torch")


class Forgetful(layers.Layer):
    """Its config leaves the factor out."""

    def __init__(self, factor=1.0, **options):
        super().__init__(**options)
        self.factor = factor

    def call(self, x):
        return x * self.factor

    def get_config(self):
        return super().get_config() | {"factor": self.factor + 1}


@pytest.fixture
def convert(monkeypatch, capsys):
    def run(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["kerchive", "convert", *map(str, arguments)])
        monkeypatch.setattr(sys, "path", list(sys.path))
        threshold = gc.get_threshold()
        with warnings.catch_warnings(), pytest.raises(SystemExit) as caught:
            kerchive.cli.main()
        gc.set_threshold(*threshold)
        shown = capsys.readouterr()
        assert caught.value.code == code, shown
        return shown

    return run


@pytest.fixture
def model(path):
    model = compiled(functional(layers.Dense(3, "tanh", name="body"), layers.Dense(2, name="head")))
    model.train_on_batch(X, Y)
    kerchive.save(model, path, state={"rng": np.random.default_rng(0)}, metadata={"by": "me"})
    return model


def test_each_format_is_written_checked_and_read_by_its_own_reader(model, path, convert):
    before = path.read_bytes()
    for name in ("m.keras", "m.weights.h5", "m.safetensors"):
        shown = convert(path, path.with_name(name))
        assert "outputs are the same" in shown.out and "rng" in shown.err
    stock = keras.models.load_model(path.with_name("m.keras"))
    assert_same(values(stock.weights), values(model.weights))
    flat = safetensors.numpy.load_file(path.with_name("m.safetensors"))
    assert_same([flat["body/kernel"]], values(model.weights[:1]))
    assert path.read_bytes() == before


@pytest.mark.only("tensorflow", "tf_keras")
def test_a_saved_model_is_served_once_before_it_is_published(model, path, convert):
    assert "Its outputs" in convert(path, path.with_name("1"), "--format", "saved_model").out
    assert (path.with_name("1") / "saved_model.pb").exists()


@ONE
def test_an_old_file_in_a_process_of_its_own(tmp_path):
    found = as_json("convert", OLD_FILES / "tf215_adam.h5", tmp_path / "new.h5")
    assert found["checked"] == "Its outputs are the same."
    assert_predicts(kerchive.load(tmp_path / "new.h5"), dict(np.load(OLD_FILES / "tf215_adam.npz")))
    assert kerchive.open(tmp_path / "new.h5").optimizers == {"optimizer": "Adam"}


@ONE
def test_a_copy_keeps_everything_and_deploy_keeps_the_model_alone(model, path, convert):
    url = f"memory://{uuid.uuid4()}/copy.h5"
    convert(path, url)
    assert not kerchive.diff(path, url)
    assert "--overwrite" in convert("--deploy", path, url, code=3).err
    convert("--deploy", "--overwrite", path, url)
    with kerchive.open(url) as archive:
        assert {name.partition("/")[0] for name in archive.tensors} == {"body", "head"}
        assert archive.metadata == {"by": "me"}


@ONE
def test_the_input_is_never_the_target(model, path, convert):
    (link := path.with_name("link.h5")).symlink_to(path)
    for target in path, link, path.as_uri():
        assert "replace the input" in convert("--deploy", "-f", path, target, code=2).err


@ONE
def test_weights_alone_need_a_model_unless_they_stay_weights(model, path, convert):
    model.get_layer("head").bias.assign_add(np.ones(2, "float32"))
    model.save_weights(weights := path.with_name("w.weights.h5"))
    assert "--model" in convert(weights, path.with_name("new.h5"), code=2).err
    convert(weights, path.with_name("new.h5"), "--model", path)
    assert_same(values(kerchive.load(path.with_name("new.h5")).weights), values(model.weights))
    convert(weights, path.with_name("w.safetensors"), "--deploy")
    assert len(safetensors.numpy.load_file(path.with_name("w.safetensors"))) == 4


@ONE
def test_consent_is_given_by_flags_and_an_unfaithful_result_is_not_published(path, convert):
    kerchive.save(
        functional(Forgetful(), layers.Lambda(lambda x: x * 2 if x is not None else x)), path
    )
    refusal = convert(path, target := path.with_name("m.keras"), "--deploy", code=3).err
    assert f'--trust "{__name__}" --run-code' in refusal
    consent = "--trust", __name__, "--run-code"
    assert "other outputs" in convert(path, target, "--deploy", *consent, code=1).err
    assert not target.exists()


@ONE
def test_a_file_with_a_base_is_shown_as_such_and_joined_into_the_very_file(model, path, convert):
    base, delta, joined = map(path.with_name, ("base.h5", "delta.h5", "joined.h5"))
    path.rename(base)
    model.get_layer("head").bias.assign([1, 2])
    kerchive.save(model, path, state={"rng": np.random.default_rng(0)})
    kerchive.save(model, delta, state={"rng": np.random.default_rng(0)}, base=base)
    assert "replace the input" in convert(delta, base, "--force", code=2).err
    base = base.rename(base.with_name("moved.h5"))
    assert as_json("inspect", delta)["bases"]["base.h5"]["tensors"] > 3
    assert "base=" in convert(delta, joined, code=3).err
    assert as_json("diff", path, delta, "--base", base)["same"]
    convert(delta, joined, "--base", base)
    assert joined.read_bytes() == path.read_bytes()
    convert(delta, path.with_name("m.keras"), "--base", base)


@ONE
@pytest.mark.parametrize("more", [(), ("--deploy",)])
@pytest.mark.parametrize("name", ["half.h5", "half.safetensors"])
def test_dtype_rounds_the_weights_and_says_by_how_much(model, path, convert, name, more):
    shown = convert(path, half := path.with_name(name), "--dtype", "float16", *more)
    assert "largest change" in shown.err
    expected = [weight.astype("float16") for weight in values(model.weights)]
    assert_same([kerchive.open(half).tensors["body/kernel"]], expected[:1])
    if name == "half.h5":
        assert_same(
            values(keras.models.load_model(half).weights), [w.astype("f4") for w in expected]
        )


@ONE
def test_best_takes_the_checkpoint_that_the_run_kept_as_its_best(model, tmp_path, convert):
    keep = kerchive.Keep(last=1, best=1, monitor="score", mode="max")
    run = kerchive.Run(tmp_path / "run", keep=keep, incremental=True)
    for step, score in enumerate([1, 3, 2]):
        run.save(step, model, metrics={"score": score, "val_loss": score})
    convert(tmp_path / "run", best := tmp_path / "best.h5", "--best")
    assert as_json("ls", tmp_path / "run")["checkpoints"][0]["bases"]
    run.clear()
    assert kerchive.open(best).step == 1
    assert_same(values(kerchive.load(best).weights), values(model.weights))
