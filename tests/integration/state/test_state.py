"""Optimizers on their own, and everything that goes in `state=`."""

import collections
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy

import flavours
import forks
import kerchive
from training.own_loop import Counter, advance, loop_state, step
from zoo.base import (
    IS_KERAS3,
    X,
    Y,
    assert_same,
    compiled,
    keras,
    mlp,
    to_numpy,
    values,
)

optimizers = keras.optimizers
OPTIMIZERS = {
    "adam": lambda: optimizers.Adam(0.05),
    "ema": lambda: optimizers.RMSprop(0.05, momentum=0.5, use_ema=True),
    "scaled": lambda: keras.mixed_precision.LossScaleOptimizer(optimizers.Adam(0.05)),
}
if not IS_KERAS3:
    OPTIMIZERS["legacy"] = lambda: optimizers.legacy.Adam(0.05)


def stepped(optimizer):
    model = mlp()
    for _ in range(3):
        step(model, optimizer)
    return model, optimizer


def twin(model):
    copy = mlp()
    copy.set_weights(model.get_weights())
    return copy


@pytest.fixture(scope="module")
def model():
    return mlp()


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("into", ["built", "unbuilt", "saved again while unbuilt", "fit"])
def test_an_optimizer_alone(path, kind, into):
    model, optimizer = stepped(OPTIMIZERS[kind]())
    kerchive.save(optimizer, path)
    copy, fresh = twin(model), OPTIMIZERS[kind]()
    if into == "built":
        step(copy, fresh)
        copy.set_weights(model.get_weights())

    report = kerchive.restore(fresh, path)

    assert int(to_numpy(fresh.iterations)) == 3
    assert bool(report.deferred) == (into != "built")
    if into == "saved again while unbuilt":
        kerchive.save(fresh, path)
        kerchive.restore(fresh := OPTIMIZERS[kind](), path)
    for pair in ((model, optimizer), (copy, fresh)):
        compiled(*pair).train_on_batch(X, Y) if into == "fit" else step(*pair)
    assert_same(values(copy.weights), values(model.weights))


def test_state_that_waits_refuses_other_variables_every_time(path):
    kerchive.save(stepped(optimizers.Adam())[1], path)
    kerchive.restore(fresh := optimizers.Adam(), path)
    other = mlp(units=1)
    before = values(other.weights)
    for _ in range(2):
        with pytest.raises(kerchive.MismatchError, match=r"stored \(6, 2\), model has \(6, 1\)"):
            step(other, fresh)
    assert_same(values(other.weights), before)


def test_an_optimizer_can_be_taken_from_a_models_file(path):
    model, optimizer = stepped(optimizers.Adam(0.05))
    kerchive.save(compiled(model, optimizer), path)
    copy, fresh = twin(model), optimizers.Adam()
    kerchive.restore(fresh, path)
    step(model, optimizer)
    step(copy, fresh)
    assert_same(values(copy.weights), values(model.weights))


def test_load_says_that_an_optimizer_needs_restore(path):
    kerchive.save(optimizers.Adam(), path)
    with pytest.raises(kerchive.UsageError, match=r"holds an optimizer.*restore"):
        kerchive.load(path)


def test_a_custom_loop_goes_on_in_a_fresh_process(path):
    model, state = loop_state()
    compiled(mlp()).fit(X, Y, epochs=2, verbose=0, callbacks=state["callbacks"])
    for _ in range(3):
        advance(model, state)
    kerchive.save(model, path, state=state)
    program = (
        "import sys, kerchive; from training.own_loop import loop_state, advance;"
        "model, state = loop_state(); buffer = state['buffer'];"
        "kerchive.restore(model, sys.argv[1], state=state); assert state['buffer'] is buffer;"
        "print(advance(model, state))"
    )
    assert forks.run("-c", program, path).strip() == advance(model, state)


def test_state_that_is_not_asked_for_is_reported_and_state_that_is_absent_is_an_error(model, path):
    kerchive.save(model, path, state={"epoch": 3, "counter": Counter(2)})
    state = {"epoch": 0}
    report = kerchive.restore(model, path, state=state)
    assert state == report.state == {"epoch": 3}
    assert report.unused == ("@state/counter/@get_state",)
    assert kerchive.load(path).count_params() == model.count_params()

    state = {"epoch": 0, "optimizer": optimizers.Adam(), "step": 0}
    with pytest.raises(kerchive.MismatchError) as caught:
        kerchive.restore(model, path, state=state)
    assert {"@state/step", "@state/optimizer/iterations"} < set(caught.value.problems)
    assert state["epoch"] == 0


def test_a_failing_set_state_takes_everything_back(path):
    class Refusing(Counter):
        def set_state(self, state):
            raise OSError("no such shard")

    stored = {
        "a": Counter(5),
        "b": np.ones(2),
        "c": 7,
        "d": np.random.default_rng(1),
        "z": Counter(),
    }
    kerchive.save(compiled(*stepped(optimizers.Adam())), path, state=stored)
    model, generator = compiled(mlp()), np.random.default_rng(2)
    state = {"a": Counter(1), "b": np.zeros(2), "c": 0, "d": generator, "z": Refusing()}
    before = values(model.weights)

    with pytest.raises(kerchive.MismatchError, match=r"@state/z.*no such shard"):
        kerchive.restore(model, path, state=state)

    assert (state["a"].count, state["b"].tolist(), state["c"]) == (1, [0, 0], 0)
    assert generator.random() == np.random.default_rng(2).random()
    assert_same(values(model.weights), before)
    assert int(to_numpy(model.optimizer.iterations)) == 0


def test_an_array_of_another_shape_is_a_mismatch(model, path):
    kerchive.save(model, path, state={"buffer": np.ones(5)})
    with pytest.raises(kerchive.MismatchError, match=r"stored \(5,\), given \(3,\)"):
        kerchive.restore(model, path, state={"buffer": np.zeros(3)})
    assert kerchive.restore(model, path, state={"buffer": None}).state["buffer"].shape == (5,)


def cyclic():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    "value", [threading.Lock(), lambda: 1, {"deep": [object()]}, cyclic(), np.array([{}])]
)
def test_what_is_not_state_is_refused_by_name(model, path, value):
    for arguments in ({"state": {"thing": value}}, {"metadata": {"thing": value}}):
        with pytest.raises(kerchive.UnsavableError, match="thing"):
            kerchive.save(model, path, **arguments)
    assert not path.exists()


_texts = st.text(st.characters(), max_size=8)
_keys = _texts | st.integers() | st.tuples(st.integers(), _texts) | st.none()
_numbers = st_numpy.boolean_dtypes() | st_numpy.integer_dtypes(endianness="=")
_numbers |= st_numpy.floating_dtypes(endianness="=") | st_numpy.complex_number_dtypes(
    endianness="="
)
_arrays = st_numpy.arrays(_numbers, st_numpy.array_shapes(min_dims=0, min_side=0, max_side=3))
_atoms = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.integers(min_value=2**64), st.floats(), _texts),
    *(
        st.binary(max_size=300),
        st.complex_numbers(),
        st.datetimes(),
        st.timedeltas(),
        st.fractions(),
    ),
    *(_arrays, _arrays.map(np.transpose), _numbers.flatmap(st_numpy.from_dtype)),
    st.lists(_texts).map(lambda items: np.array(items, object)),
    st.frozensets(st.integers(), max_size=1),
)
_trees = st.recursive(
    _atoms,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.lists(inner, max_size=3).map(lambda items: collections.deque(items, 5)),
        st.dictionaries(_keys, inner, max_size=3),
        st.dictionaries(_texts, inner, max_size=3).map(collections.OrderedDict),
    ),
    max_leaves=8,
)


def exactly(value):
    with np.printoptions(floatmode="unique"):
        return repr(value)


@pytest.mark.once("jax")
@given(state=st.dictionaries(_texts, _trees, max_size=3), metadata=_trees)
def test_plain_data_comes_back_exactly(model, tmp_path_factory, state, metadata):
    path = tmp_path_factory.getbasetemp() / "plain.h5"
    kerchive.save(model, path, state=state, metadata=[metadata], architecture=False, durable=False)
    with kerchive.open(path) as archive:
        assert exactly(archive.state) == exactly(state)
        assert exactly(archive.metadata) == exactly([metadata])


@pytest.mark.only("jax")
def test_a_sharded_array_in_state_keeps_its_sharding(path):
    program = """if True:
        import collections, sys, jax, keras, numpy as np, kerchive
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        columns = NamedSharding(Mesh(np.array(jax.devices()), ("m",)), PartitionSpec(None, "m"))
        Moments = collections.namedtuple("Moments", "count mu")

        def state(fill):
            mu = {"dense": [jax.device_put(np.full((3, 4), fill, "float32"), columns)]}
            return {"optimizer": (Moments(jax.device_put(fill, jax.devices()[1]), mu), ())}

        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        kerchive.save(model, sys.argv[1], state=state(5))
        kerchive.restore(model, sys.argv[1], state=(filled := state(0)))
        count, mu = filled["optimizer"][0]
        assert count == 5 and count.devices() == {jax.devices()[1]}
        assert mu["dense"][0].sum() == 60 and mu["dense"][0].sharding == columns
    """
    two = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    flavours.run("-c", program, path, variables=two)
