"""Resuming `fit` on Grain's datasets. `make test-ecosystem` runs it."""

import shutil

import numpy as np
import pytest

import flavours
import kerchive
from training import fits
from training.kit import Crash, CrashAt, network
from zoo.base import assert_same, values

grain = pytest.importorskip("grain", reason="Run `make test-ecosystem`")
pytestmark = pytest.mark.only("jax", "tensorflow", "torch")
AHEAD = grain.ReadOptions(num_threads=2, prefetch_buffer_size=4)
IN_TURN = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)


class Rows:
    def __init__(self):
        self.read = set()

    def __len__(self):
        return len(fits.X)

    def __getitem__(self, index):
        self.read.add(index)
        return fits.X[index], fits.Y[index]

    def __repr__(self):
        return "Rows()"


def jitter(row, rng):
    return row[0] + rng.normal(size=4).astype("float32"), row[1]


def mapped(seed=1):
    return grain.MapDataset.source(Rows()).seed(seed).shuffle().random_map(jitter)


def loader(source):
    sampler = grain.samplers.IndexSampler(len(source), shuffle=True, num_epochs=1, seed=2)
    return grain.DataLoader(
        data_source=source, sampler=sampler, operations=[grain.transforms.Batch(8)]
    )


def windowed():
    rows = mapped().to_iter_dataset().filter(lambda row: row[1][0] > -1.5)
    return grain.experimental.WindowShuffleIterDataset(rows, window_size=10, seed=3).batch(8)


# Each with the arguments of `fit` and of `compile`.
DATASETS = {
    "map": (lambda: mapped().batch(8), {}, {}),
    "endless": (
        lambda: mapped().repeat().batch(8).to_iter_dataset(AHEAD),
        {"steps_per_epoch": 5},
        {},
    ),
    "iter": (windowed, {}, {}),
    "loader": (lambda: loader(Rows()), {}, {}),
    "loader_without_a_repr": (
        lambda: loader(type("Plain", (Rows,), {"__repr__": object.__repr__})()),
        {},
        {},
    ),
    "two_steps_at_once": (lambda: mapped().batch(4), {}, {"steps_per_execution": 2}),
}


def fit(data, *callbacks, epochs=3, compiling=None, **options):
    model = network(**compiling or {})
    model.fit(data, epochs=epochs, shuffle=False, verbose=0, callbacks=list(callbacks), **options)
    return values(model.weights)


SLOW = pytest.mark.thorough("tensorflow")


@pytest.mark.parametrize("name", [pytest.param(name, marks=SLOW) for name in DATASETS])
def test_a_resume_is_exact_from_any_step(name, tmp_path):
    make, options, compiling = DATASETS[name]
    expected = fit(make(), compiling=compiling, **options)
    whole = kerchive.Checkpoint(tmp_path / "whole", every_steps=1, every_epochs=1, keep=None)
    assert_same(fit(make(), whole, compiling=compiling, **options), expected)
    checkpoints = whole.run.list()[:-1]
    for saved in checkpoints if flavours.IS_THOROUGH else checkpoints[5:9:3]:
        (folder := tmp_path / str(saved.step)).mkdir()
        shutil.copy(saved.url, folder)
        checkpoint = kerchive.Checkpoint(folder)
        assert_same(fit(make(), checkpoint, compiling=compiling, **options), expected)
        assert (checkpoint.resumed.step, checkpoint.resumed.reasons) == (saved.step, ())


def test_the_skipped_batches_are_not_read_even_on_a_second_resume(tmp_path):
    def attempt(*callbacks, folder=tmp_path):
        data = grain.MapDataset.source(rows).batch(4).to_iter_dataset(IN_TURN)
        return fit(data, kerchive.Checkpoint(folder, every_steps=1), *callbacks, epochs=1)

    for batch in (6, 8):
        rows = Rows()
        with pytest.raises(Crash):
            attempt(CrashAt(0, batch))
    rows = Rows()
    resumed = attempt()
    # Keras looks at the first two batches for their shapes.
    assert rows.read == {*range(8), *range(32, 44)}
    assert_same(resumed, attempt(folder=tmp_path / "alone"))


@pytest.mark.only("torch")
def test_a_dataset_that_does_not_repeat_is_not_called_exact(tmp_path):
    for epochs in (1, 2):
        data = mapped().map(lambda row: jitter(row, np.random.default_rng())).batch(8)
        fit(data, checkpoint := kerchive.Checkpoint(tmp_path), epochs=epochs)
    assert "random_map" in checkpoint.resumed.reasons[0]


class Noisy(Rows):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def __getitem__(self, index):
        row = super().__getitem__(index)
        return jitter(row, self.rng) if index == 40 else row


def with_a_closure():
    rng = np.random.default_rng(0)
    rows = grain.MapDataset.source(Rows())
    return rows.map_with_index(lambda index, row: jitter(row, rng) if index == 40 else row).batch(8)


def with_a_deep_source():
    rows = grain.MapDataset.source(Noisy())
    for _ in range(12):
        rows = rows.map(tuple)
    return rows.batch(8).to_iter_dataset(IN_TURN)


@pytest.mark.only("torch")
@pytest.mark.parametrize("make", [with_a_closure, with_a_deep_source, lambda: loader(Noisy())])
def test_a_generator_that_only_a_late_row_draws_from_is_not_called_exact(make, tmp_path):
    for epochs in (1, 2):
        fit(make(), checkpoint := kerchive.Checkpoint(tmp_path), epochs=epochs)
    assert "random_map" in checkpoint.resumed.reasons[0]


@pytest.mark.only("torch")
def test_a_finished_run_is_not_taken_for_that_of_another_dataset(tmp_path):
    fit(mapped().batch(8), kerchive.Checkpoint(tmp_path))
    with pytest.raises(kerchive.MismatchError, match="first batch"):
        fit(mapped(seed=2).batch(8), kerchive.Checkpoint(tmp_path))
