"""A Keras that is too old, or that has changed what kerchive relies on, is refused."""

import pytest

import forks
import kerchive
from zoo.base import IS_KERAS3, X, Y, compiled, functional, keras, layers, mlp

on_each_keras = pytest.mark.only("torch", "tf_keras")

OF_MODELS = ["_compile_config", "_auto_config" if IS_KERAS3 else "_compiled_trainable_state"]
OF_LAYERS = ["_supports_masking", "_input_spec", "_tracker" if IS_KERAS3 else "_trainable_weights"]


@on_each_keras
@pytest.mark.parametrize("name", [*OF_MODELS, *OF_LAYERS])
def test_a_private_name_that_is_gone_is_an_error(name, path):
    kerchive.save(model := compiled(mlp()), path, metadata="good")
    del vars(model if name in OF_MODELS else model.layers[0])[name]
    with pytest.raises(kerchive.UsageError, match=f"has no {name}.*pip install"):
        kerchive.save(model, path)
    assert kerchive.open(path).metadata == "good"


@on_each_keras
def test_a_compile_of_the_users_own_needs_none_of_those_names(path):
    model = functional(layers.Dense(2))
    setattr(model, "compiled" if IS_KERAS3 else "_is_compiled", True)
    kerchive.save(model, path)
    assert getattr(kerchive.load(path), "optimizer", None) is None


@on_each_keras
def test_a_callback_that_keeps_its_progress_elsewhere_is_an_error(tmp_path):
    plateau = keras.callbacks.ReduceLROnPlateau()
    del plateau.cooldown_counter
    with pytest.raises(kerchive.UsageError, match="ReduceLROnPlateau has no cooldown_counter"):
        kerchive.save(compiled(mlp()), tmp_path / "a.h5", state={"plateau": plateau})


START = """
import io, random, sys, numpy as np, pytest, kerchive
from zoo.base import IS_KERAS3, X, Y, compiled, keras, layers, mlp
"""
RENAMED = """
def rename(code, old, new):
    return code.replace(co_names=tuple(new if name == old else name for name in code.co_names))

name = "_exclude_from_weight_decay"
for cls in keras.optimizers.Optimizer.__mro__:
    for member in vars(cls).values():
        if hasattr(member, "__code__"):
            member.__code__ = rename(member.__code__, name, "_exempt")
with pytest.raises(kerchive.UsageError, match=f"has no {name}"):
    kerchive.save(compiled(mlp()), io.BytesIO())
"""
TOO_OLD = """
keras.__version__ = old = "3.11.3" if IS_KERAS3 else "2.14.0"
with pytest.raises(kerchive.UsageError, match=f"{old} is too old.*pip install"):
    kerchive.save(mlp(), io.BytesIO())
"""
NEWER = """
keras.__version__ = "3.99.0" if IS_KERAS3 else "2.99.0"
model, made, make = compiled(mlp()), [], keras.Input
keras.Input = lambda *args, **kwargs: made.append(args) or make(*args, **kwargs)

def next_of_each(action):
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    action()
    draws = random.random(), np.random.random()
    other = keras.Sequential([keras.Input((2,)), layers.Dense(2), layers.BatchNormalization()])
    names = [layer.name for layer in (other, *other.layers, keras.Input((1,)))]
    return names, other.get_weights()[0].tolist(), draws

# On Keras 3.12, the first of these calls imports a library that draws a number.
keras.utils.set_random_seed(0)
assert next_of_each(lambda: kerchive.save(model, io.BytesIO())) == next_of_each(lambda: None)
kerchive.save(model, io.BytesIO())
assert len(made) == 2 * 2 + 1, "One model more than this program's, for both saves"
"""
NEWER_AND_CHANGED = """
keras.__version__ = "3.99.0" if IS_KERAS3 else "2.99.0"
config = layers.BatchNormalization.get_config
layers.BatchNormalization.get_config = lambda self: config(self) | {"epsilon": 1e-3}
model, folder = compiled(mlp()), sys.argv[1]
for save in (
    lambda: kerchive.save(model, f"{folder}/a.h5"),
    lambda: kerchive.save(model, f"{folder}/a.keras"),
    lambda: kerchive.save_async(model, f"{folder}/a.h5"),
    lambda: model.fit(X, Y, verbose=0, callbacks=[kerchive.Checkpoint(folder)]),
):
    with pytest.raises(kerchive.UsageError, match="round trip: it lost its predictions"):
        save()
"""


@on_each_keras
@pytest.mark.parametrize("program", ["RENAMED", "TOO_OLD", "NEWER", "NEWER_AND_CHANGED"])
def test_another_release(program, tmp_path):
    forks.run("-c", START + globals()[program], tmp_path)
    assert not [*tmp_path.glob("*.h5"), *tmp_path.glob("*.keras")]


@pytest.mark.only("jax")
def test_hosts_that_cannot_reach_each_other_do_not_save(tmp_path, monkeypatch):
    import jax

    kerchive.save(model := compiled(mlp()), path := tmp_path / "a.h5", metadata="good")
    before = model.get_weights()[0]
    monkeypatch.setattr(jax, "process_count", lambda: 4)
    run = tmp_path / "run"
    for save in (
        lambda: kerchive.save(model, path),
        lambda: kerchive.save_async(model, path),
        lambda: kerchive.Run(run).save(1, model),
        lambda: model.fit(X, Y, verbose=0, callbacks=[kerchive.Checkpoint(run)]),
    ):
        with pytest.raises(kerchive.UsageError, match=r"4 processes.*initialize.*cluster=False"):
            save()
    assert not run.exists() and (model.get_weights()[0] == before).all()
    kerchive.restore(model, path)
    assert kerchive.open(path).metadata == "good"
    kerchive.save(model, path, metadata="alone", cluster=False)
    assert kerchive.open(path).metadata == "alone"
