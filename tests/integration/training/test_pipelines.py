"""Datasets inside the stages of a tf.data pipeline, and what a pipeline was made from."""

import json
import shutil

import numpy as np
import pytest

import forks
import kerchive
from zoo.base import assert_same, compiled, keras, layers, values

pytestmark = pytest.mark.only("tensorflow", "tf_keras")
on_one = pytest.mark.only("tensorflow")
NAMES = ["captured", "nested", "windows", "deep", "sampled", "repeated", "listed", "lines"]


@pytest.fixture
def cases():
    """Imported late, as a run on another back end has no use for TensorFlow."""
    from training import pipelines

    pipelines.tf.random.set_seed(None)
    return pipelines


def train(cases, make, folder):
    model = compiled(keras.Sequential([keras.Input((4,)), layers.Dense(2)]), "sgd")
    model.set_weights([np.ones((4, 2)), np.ones(2)])
    dataset = make().batch(6).apply(cases.tf.data.experimental.assert_cardinality(4))
    checkpoint = kerchive.Checkpoint(folder, every_steps=2, keep=None, verbose=False)
    model.fit(dataset, epochs=4, verbose=0, shuffle=False, callbacks=[checkpoint])
    return values(model.weights), checkpoint


def resumes(cases, make, folder, steps):
    expected, whole = train(cases, make, folder / "whole")
    for saved in whole.run:
        if saved.step in steps:
            (folder / saved.name).mkdir()
            shutil.copy(saved.url, folder / saved.name)
            found, checkpoint = train(cases, make, folder / saved.name)
            yield expected, found, checkpoint.resumed


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.thorough("tf_keras")
def test_a_seeded_shuffle_inside_a_stage_resumes_bit_for_bit(cases, tmp_path, name):
    # A seed of its own, as a shuffle that another test has read counts against those like it.
    seed = 7100 + NAMES.index(name)
    outcomes = list(resumes(cases, lambda: cases.SHUFFLING[name](seed), tmp_path, (8, 10)))
    assert [resumed.reasons for _, _, resumed in outcomes] == [(), ()]
    for expected, found, _ in outcomes:
        assert_same(found, expected)


def test_an_unseeded_shuffle_inside_a_stage_is_not_exact(cases, tmp_path):
    ((_, _, resumed),) = resumes(cases, lambda: cases.deep(None), tmp_path, (8,))
    assert "pass seed= to shuffle" in resumed.reasons[0]


@on_one
def test_what_does_not_repeat_itself_is_a_hazard_at_any_depth(cases):
    tf, Dataset, Pipeline = cases.tf, cases.Dataset, cases.Pipeline

    def hazard(dataset, stored=None):
        pipeline = Pipeline(dataset)
        return " ".join(pipeline.hazards((stored or pipeline).seeds))

    for make in cases.SHUFFLING.values():
        assert "pass seed= to shuffle" in hazard(make(None))
        assert "pass seed= to shuffle" in hazard(make(1), stored=Pipeline(make(2)))

    def numbers():
        return Dataset.range(4)

    kinds = [
        ("pass seed=", Dataset.random),
        ("generator", lambda: Dataset.from_generator(lambda: iter([1]), tf.int64)),
        ("set_random_seed", lambda: numbers().map(lambda _: tf.random.normal(()))),
        ("any order", lambda: numbers().map(abs, num_parallel_calls=2, deterministic=False)),
        ("any order", lambda: numbers().interleave(Dataset.range, 2, 1, 2, deterministic=False)),
    ]
    for words, make in kinds:
        outer = make()
        assert words in hazard(outer)
        assert words in hazard(numbers().flat_map(lambda _, make=make: make()))
        assert words in hazard(numbers().flat_map(lambda _, outer=outer: outer))
        assert words in hazard(Dataset.from_tensors(outer).flat_map(lambda inner: inner))
    for make in (cases.captured, cases.nested):
        assert "several threads" in hazard(make(7200, num_parallel_calls=2))
    used = cases.captured(7201)
    Pipeline(used).mark_used()
    assert [Pipeline(made).times_used() for made in (used, cases.captured(7201))] == [1, 0]


@on_one
def test_pipelines_that_share_a_shuffle_are_told_from_those_with_equal_ones(cases):
    Dataset, Pipeline = cases.Dataset, cases.Pipeline

    def uses(stage):
        inside = Dataset.range(2).flat_map(lambda _: stage)
        among = Dataset.from_tensor_slices([stage]).flat_map(lambda inner: inner)
        return [Pipeline(d) for d in (stage.take(2), stage.skip(2).repeat(), inside, among)]

    ours, equal = uses(cases.rows().shuffle(9, seed=1)), uses(cases.rows().shuffle(9, seed=1))
    fixed = uses(cases.rows().shuffle(9, seed=1, reshuffle_each_iteration=False))
    assert all(a.shares_shuffle_with(b) for a in ours for b in ours)
    assert not any(a.shares_shuffle_with(b) for a in ours for b in equal)
    assert not any(a.shares_shuffle_with(b) for a in fixed for b in fixed)
    assert [pipeline.restarts_shuffle for pipeline in ours] == [False, True, True, True]
    assert Pipeline(cases.rows().shuffle(9, seed=1, reshuffle_each_iteration=None)).reshuffles
    assert not any(pipeline.reshuffles for pipeline in (*fixed, Pipeline(cases.deep(1))))


@on_one
def test_a_fingerprint_is_the_same_in_another_process(cases):
    # Moves the generated names on.
    cases.fingerprints()
    assert cases.fingerprints() == json.loads(forks.run("-m", "training.pipelines"))
    assert "unknown" not in json.dumps(cases.fingerprints())


@on_one
def test_a_fingerprint_differs_with_each_edit_that_changes_the_elements(cases):
    tf, Dataset, rows, X = cases.tf, cases.Dataset, cases.rows, cases.X
    slices, numbers = Dataset.from_tensor_slices, Dataset.range(9)

    def edits(n):
        large = tf.constant(np.arange(1000) * n)
        yield slices(X + n)
        yield slices({"a": X, "b": X + n})
        yield slices(tf.ragged.constant([[1], [n, 3]]))
        yield slices(tf.sparse.from_dense([[0, n], [1, 0]]))
        yield Dataset.from_tensors(tf.ragged.constant([[1], [n, 3]]))
        yield Dataset.range(n)
        yield tf.data.TFRecordDataset([f"{n}.tfrecord"])
        yield tf.data.TextLineDataset(f"{n}.txt")
        yield from (numbers.batch(n), numbers.take(n), numbers.skip(n), numbers.shard(3, n))
        yield numbers.shuffle(n)
        yield numbers.take(3).skip(3) if n == 1 else numbers.skip(3).take(3)
        yield numbers.map(lambda x: x + n)
        yield numbers.map(tf.negative if n == 1 else tf.square)
        yield rows().map(lambda x, y: (x, y) if n == 1 else (y, x))
        yield numbers.map(lambda x: tf.gather(large, x))
        yield numbers.map(tf.function(lambda x: tf.cond(x > 0, lambda: x * n, lambda: x)))
        yield numbers.flat_map(lambda x: Dataset.range(x).batch(n))
        outer = slices(X + n)
        yield numbers.flat_map(lambda _: outer)
        yield slices([outer, slices(X)])

    found = [cases.fingerprint(dataset) for n in (1, 2) for dataset in edits(n)]
    assert len({json.dumps(fingerprint) for fingerprint in found}) == len(found)


@on_one
def test_a_fingerprint_ignores_speed_and_seeds_and_moves_no_shuffle_on(cases):
    tf, Dataset, Pipeline = cases.tf, cases.Dataset, cases.Pipeline

    def make(n, calls):
        def part(_):
            return Dataset.range(4).shuffle(4, seed=n).map(abs, calls).prefetch(n)

        inner = Dataset.range(2).interleave(part, 2, num_parallel_calls=calls)
        return inner.shuffle(8, seed=n).map(abs, calls).batch(2).prefetch(n)

    assert cases.fingerprint(make(1, None)) == cases.fingerprint(make(2, 2))

    looked_at, untouched = cases.nested(1), cases.nested(1)
    Pipeline(looked_at).fingerprint()
    np.testing.assert_equal(*(list(d.as_numpy_iterator()) for d in (looked_at, untouched)))

    batches = cases.rows().batch(8)
    found = Pipeline(batches).fingerprint()
    assert (found["stages"], found["1.Batch.batch_size"]) == ("TensorSlice Batch", 8)
    np.testing.assert_array_equal(found["0.TensorSlice.tensors.0"], cases.X)
    strategy = tf.distribute.MirroredStrategy(["CPU:0"])
    for spread in (
        strategy.experimental_distribute_dataset(batches),
        strategy.distribute_datasets_from_function(lambda _: batches),
    ):
        assert Pipeline(spread).fingerprint()["stages"] in ("TensorSlice Batch", "unknown")
