"""What people keep as attributes, in `state=` and in `metadata=` comes back, or is refused."""

import argparse
import collections
import dataclasses
import operator
import threading

import numpy as np
import pytest

import flavours
import forks
import kept
import kerchive
from zoo.base import FLAVOUR, X, assert_same, functional, keras, layers, mlp, ops, to_numpy


def test_structs_zones_and_structured_arrays_come_back_in_a_fresh_process(path):
    report = kerchive.save(mlp(), path, state=kept.plain(), metadata=kept.plain())
    assert report.tensors < 100
    forks.run("-m", "kept", path)


@pytest.mark.once("torch")
def test_given_objects_are_filled_in_place_and_field_by_field(path):
    model = mlp()
    stored = {"all": {"config": kept.Config(0.5, [1]), "args": argparse.Namespace(w=np.ones(2))}}
    kerchive.save(model, path, state=stored | {"table": collections.defaultdict(lambda: 1, a=2)})
    config, args, table = kept.Config(0.1), argparse.Namespace(w=np.zeros(2)), {}
    weights, table = args.w, collections.defaultdict(lambda: 7)
    kerchive.restore(model, path, state={"all": {"config": config, "args": args}, "table": table})
    assert config == kept.Config(0.5, [1])
    assert args.w is weights and weights.tolist() == [1, 1]
    assert (table["a"], table["b"]) == (2, 7)

    args.new_flag = True
    with pytest.raises(kerchive.MismatchError, match="@state/all/args/new_flag"):
        kerchive.restore(model, path, state={"all": {"config": config, "args": args}})


@pytest.mark.once("torch")
def test_a_class_that_is_not_defined_fails_a_restore_but_not_the_metadata(path):
    program = """if True:
        import dataclasses, enum, sys, kerchive
        from zoo.base import mlp
        Gone = dataclasses.make_dataclass("Gone", ["rate"])
        values = [Gone(0.5), enum.IntEnum("Level", "LOW HIGH").HIGH]
        kerchive.save(mlp(), sys.argv[1], state={"values": values}, metadata=values)
    """
    forks.run("-c", program, path)
    with pytest.raises(kerchive.MismatchError, match=r"Gone.*import or define it"):
        kerchive.restore(mlp(), path, state={"values": []})
    gone, level = kerchive.open(path).metadata
    assert (gone.rate, level.name, level) == (0.5, "HIGH", 2)


@dataclasses.dataclass
class Holder:
    part: object


@pytest.mark.once("torch")
@pytest.mark.parametrize("argument", ["state", "metadata"])
@pytest.mark.parametrize(
    "value",
    [
        Holder(threading.Lock()),
        [kept.Transition(np.ones(1), 0, 0.0, object() if n == 7 else None) for n in range(2000)],
        np.ma.masked_array([1]),
        np.array([(1, None)], [("n", "i4"), ("o", "O")]),
    ],
    ids=["in a dataclass", "in a buffer", "masked", "structured with objects"],
)
def test_anything_else_is_refused_by_name_at_the_save(path, argument, value):
    with pytest.raises(kerchive.UnsavableError, match=f"@{argument}/entry"):
        kerchive.save(mlp(), path, **{argument: {"entry": value}})
    assert not path.exists()


def pytorchs_own():
    import torch

    module = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3)).double()
    optimizer = torch.optim.Adam(module.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    return {"module": module, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}


def pytorchs_step(module, optimizer, scheduler, scaler):
    import torch

    optimizer.zero_grad()
    scaler.scale(module(torch.tensor(X).double()).pow(3).mean()).backward()
    scaler.step(optimizer)
    scaler.update()
    scheduler.step()
    return [
        *(value.numpy() for value in module.state_dict().values()),
        np.array(scaler.get_scale()),
    ]


@pytest.mark.only("jax", "torch", "tf_keras")
def test_pytorchs_modules_optimizers_and_schedulers_go_on_under_any_back_end(path):
    import torch

    model, state, fresh = mlp(), pytorchs_own(), pytorchs_own() | {"tensor": None}
    for _ in range(3):
        pytorchs_step(**state)
    kerchive.save(model, path, state=state | {"tensor": torch.tensor([2**40])})
    kerchive.restore(model, path, state=fresh)
    assert fresh.pop("tensor").equal(torch.tensor([2**40]))
    assert_same(pytorchs_step(**fresh), pytorchs_step(**state))


class Using(layers.Layer):
    def __init__(self, part, use):
        super().__init__()
        self.part, self.use = part, use

    def call(self, x):
        return self.use(self.part, x)


def parts():
    """Attributes of the back end's own, each with a function that applies it. Some are random."""
    noise = np.random.default_rng().random((4, 4), "float32")
    if FLAVOUR == "torch":
        import torch

        dists, noise = torch.distributions, torch.tensor(noise)
        squashed = dists.TransformedDistribution(dists.Normal(noise[0], 1.0), dists.ExpTransform())
        return {
            "function": (torch.tanh, operator.call),
            "function from C": (torch.nn.functional.gelu, operator.call),
            "distribution": (squashed, lambda part, x: part.log_prob(x.abs())),
            "sparse": (noise.to_sparse_csr(), lambda part, x: x @ part.to_dense()),
        }
    if FLAVOUR == "jax":
        import jax

        shaped = lambda part, x: x @ part(jax.random.key(0), (4, 4))  # noqa: E731
        return {
            "function": (jax.numpy.tanh, operator.call),
            "activation": (jax.nn.relu, operator.call),
            "initializer": (jax.nn.initializers.he_normal(), shaped),
        }
    import tensorflow as tf

    ragged = tf.RaggedTensor.from_row_lengths(noise[:3], [1, 2])
    inverse = tf.linalg.LinearOperatorInversion(tf.linalg.LinearOperatorDiag(tf.Variable(noise[0])))
    return {
        "function": (tf.nn.relu, operator.call),
        "initializer": (tf.constant_initializer(2.0), lambda part, x: x + part((4,))),
        "operator": (tf.linalg.LinearOperatorFullMatrix(noise), lambda part, x: part.matvec(x)),
        "operator with a variable": (inverse, lambda part, x: part.matvec(x)),
        "ragged": (ragged, lambda part, x: x + tf.reduce_sum(part.to_tensor(), [0, 1])),
    }


def test_the_back_ends_own_objects_as_attributes(tmp_path):
    """A restore gives the same predictions, or else names the attribute that it cannot set."""
    made = [{n: functional(Using(*part)) for n, part in parts().items()} for _ in range(2)]
    for name, model in made[0].items():
        kerchive.save(model, tmp_path / f"{name}.h5", code=True)
        np.save(tmp_path / name, expected := to_numpy(model(X)))
        report = kerchive.restore(other := made[1][name], tmp_path / f"{name}.h5")
        is_reported = any("/part/" in setting for setting in report.other_settings)
        assert is_reported == (name in ("distribution", "operator")), name
        assert is_reported or np.array_equal(to_numpy(other(X)), expected), name
    program = """if True:
        import pathlib, sys, numpy, kerchive
        from zoo.base import X, assert_same, to_numpy
        for file in pathlib.Path(sys.argv[1]).glob("*.h5"):
            model = kerchive.load(file, run_code=True)
            assert_same([to_numpy(model(X))], [numpy.load(file.with_suffix(".npy"))])
    """
    forks.run("-c", program, tmp_path)


@pytest.mark.only("torch")
def test_a_distribution_that_follows_a_weight_is_refused(path):
    import torch

    following = torch.distributions.Normal(2 * torch.nn.Parameter(torch.ones(4)), 1.0)
    with pytest.raises(kerchive.UnsavableError, match=r"part is a torch\.distributions"):
        kerchive.save(functional(Using(following, lambda part, x: part.log_prob(x))), path)


def with_constants(scale, width=4):
    noise, inputs = np.random.default_rng().random(width, "float32"), keras.Input((width,))
    shifted = (inputs + ops.convert_to_tensor(2 * noise)) * scale
    return keras.Model(inputs, layers.Lambda(lambda x: x + ops.convert_to_tensor(noise))(shifted))


@pytest.mark.parametrize("architecture", [True, False])
def test_a_restore_sets_a_graphs_arrays_and_reports_the_constants_that_it_leaves(
    path, architecture
):
    kerchive.save(model := with_constants(0.5), path, architecture=architecture)
    inner = keras.Model(model.input, model.layers[-1].input)
    other = with_constants(0.5)
    other_inner = keras.Model(other.input, other.layers[-1].input)
    other_inner.predict_on_batch(X)
    (left,) = kerchive.restore(other, path).other_settings
    assert left.endswith("/function/noise")
    assert_same([other_inner.predict_on_batch(X)], [inner.predict_on_batch(X)])

    for changed in (with_constants(0.7), with_constants(0.5, width=3)):
        settings = kerchive.restore(changed, path).other_settings
        assert sum(setting.startswith("a constant of") for setting in settings) == 1


@pytest.mark.only(*flavours.KERAS3)
def test_a_glob_matches_paths_that_hold_a_position(path):
    from zoo.examples import SwitchBlock

    source, target = (functional(SwitchBlock(2), shape=(3, 4)) for _ in range(2))
    kerchive.save(source, path)
    for pattern in ("*query*/kernel", "*/#0/query*/kernel"):
        (restored,) = kerchive.restore(target, path, only=pattern).restored
        assert restored.endswith("/#0/query_dense/kernel")
    with pytest.raises(kerchive.UsageError, match="neither the file nor the model"):
        kerchive.restore(target, path, only="*SwitchBlock*")
