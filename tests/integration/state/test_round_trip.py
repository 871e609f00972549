"""Every model in the zoo is trained, saved, and brought back in a fresh process."""

import functools
import json
import traceback

import numpy as np
import pytest

import flavours
import forks
from zoo import trips
from zoo.base import CASES, FLAVOUR

# Each back end writes for one other, and reads from the third. Golden files cover the rest.
OTHER_BACKEND = {"jax": "torch", "torch": "tensorflow", "tensorflow": "jax"}.get(FLAVOUR)


def sample(names, alone=True, **shares):
    """Tracing is slow, so on these flavours a run takes one in so many, unless it is thorough."""
    share = 1 if flavours.IS_THOROUGH else shares.get(FLAVOUR, 1)
    return [
        name
        for number, name in enumerate(names)
        # JAX and TensorFlow take turns, and a case that has one flavour alone is kept if `alone`.
        if (number + (FLAVOUR == "jax")) % share == 0
        or (alone and CASES[name].flavours == (FLAVOUR,))
    ]


NAMES = sample(CASES, jax=2, tensorflow=2, tf_keras=2)
PORTABLE = sample([name for name in NAMES if CASES[name].portable], torch=8, tensorflow=4)
SHARE = sample(NAMES, jax=3, tensorflow=3, tf_keras=4)
CALLED = sample(CASES, jax=12, tensorflow=16, tf_keras=12, alone=False)
WAYS = {"again": NAMES, "restore": SHARE, "stock": SHARE}


class Trips:
    def __init__(self, folder, names, save, ways):
        self.folder, self.saves, self.ways = folder, {}, ways
        for name in names:
            try:
                self.saves[name] = save(name, folder)
            except Exception:
                self.saves[name] = traceback.format_exc()
        self.errors = functools.cache(self._errors)

    def _errors(self, flavour):
        ways = self.ways if flavour == FLAVOUR else {"load": PORTABLE}
        saved = {name for name, outcome in self.saves.items() if isinstance(outcome, dict)}
        wanted = [f"{way}:{name}" for way in ways for name in ways[way] if name in saved]
        run = forks.run if flavour == FLAVOUR else functools.partial(flavours.run, flavour=flavour)
        run("-m", "zoo.trips", self.folder, *wanted)
        return json.loads((self.folder / f"errors.{flavour}.json").read_text())

    def saved(self, name):
        if isinstance(self.saves[name], str):
            pytest.fail(self.saves[name], pytrace=False)
        return self.saves[name]

    def results(self, name, way, flavour=FLAVOUR):
        self.saved(name)
        if error := self.errors(flavour).get(f"{name}.{way}"):
            pytest.fail(error, pytrace=False)
        files = (f"{name}.original.npz", f"{name}.{way}.{flavour}.npz")
        return [dict(np.load(self.folder / file)) for file in files]


def chosen(request):
    """Imports are slow, so all the cases that a fixture is needed for travel in one process."""
    items = (item for item in request.session.items if request.fixturename in item.fixturenames)
    names = {item.callspec.params["name"] for item in items}
    return [name for name in CASES if name in names]


@pytest.fixture(scope="module")
def journeys(request, tmp_path_factory):
    return Trips(tmp_path_factory.mktemp("zoo"), chosen(request), trips.save, WAYS)


@pytest.fixture(scope="module")
def called(request, tmp_path_factory):
    ways = {"loaded": CALLED, "restored": CALLED}
    return Trips(tmp_path_factory.mktemp("calls"), chosen(request), trips.save_and_call, ways)


@pytest.mark.parametrize("name", NAMES)
def test_saving_changes_neither_the_model_nor_any_random_state(journeys, name):
    assert journeys.saved(name)["unchanged"]


@pytest.mark.parametrize(("way", "name"), [(w, n) for w in ("again", "restore") for n in WAYS[w]])
def test_it_predicts_and_trains_on_bit_for_bit(journeys, name, way):
    """To go again is to load the file, save the loaded model, and load that."""
    original, returned = journeys.results(name, way)
    assert returned.keys() == original.keys()
    for key, expected in original.items():
        np.testing.assert_array_equal(returned[key], expected, err_msg=key, strict=True)
    moved = [
        k
        for k in original
        if k.startswith("step 0")
        and not np.array_equal(original[k], original[k.replace("0", "1", 1)])
    ]
    assert moved or original["predictions/0"].tolist() != original["later predictions/0"].tolist()


@pytest.mark.parametrize("way", ["loaded", "restored"])
@pytest.mark.parametrize("name", CALLED)
@pytest.mark.thorough("tensorflow", "tf_keras")
def test_a_copy_answers_as_its_original_whatever_is_called_first(called, name, way):
    assert called.saved(name)["exact"], called.saved(name)["notes"]
    original, returned = called.results(name, way)
    if (name, way) == ("gradient_accumulator_model", "restored"):
        # It counts the buffers that the wrapper dropped when it first trained.
        del original["summary/0"], returned["summary/0"]
    assert returned.keys() == original.keys()
    assert not any(key.startswith(("predict failed", "train_on_batch failed")) for key in original)
    for key, expected in original.items():
        np.testing.assert_array_equal(returned[key], expected, err_msg=key, strict=True)


@pytest.mark.parametrize("name", WAYS["stock"])
def test_stock_keras_opens_what_the_report_promises(journeys, name):
    saved = journeys.saved(name)
    assert saved["stock"] == CASES[name].stock, saved["notes"]
    assert saved["stock"] == "model" or saved["notes"]
    original, returned = journeys.results(name, "stock")
    ways = {"model": ["load_weights", "load_model"], "weights": ["load_weights"], None: []}
    if name == "positions_outside_the_graph":
        # Its random constant is in the config, and no weight.
        ways["model"].remove("load_weights")
    if name == "graph_network":
        # The script gives its constructor other arrays each time.
        ways["weights"].clear()
    if name == "stateful_rnns":
        # Their states start from zeros, as from Keras's own file.
        ways["model"].clear()
    for way in ways[saved["stock"]]:
        for key in (key for key in original if key.startswith("predictions")):
            np.testing.assert_array_equal(returned[key.replace("predictions", way)], original[key])


@pytest.mark.parametrize("name", PORTABLE)
@pytest.mark.only(*flavours.KERAS3)
@pytest.mark.also_needs(flavour=OTHER_BACKEND)
def test_it_loads_on_another_back_end(journeys, name):
    original, returned = journeys.results(name, "load", OTHER_BACKEND)
    assert returned.keys() == original.keys()
    for key, expected in original.items():
        if key.startswith("predictions") or CASES[name].trains_alike:
            np.testing.assert_allclose(returned[key], expected, rtol=2e-3, atol=2e-3, err_msg=key)
