"""An installed library's class that has its own config and save hooks is taken at its word."""

import importlib
import sys

import pytest

import flavours
import kerchive
from training import stateful
from zoo.base import X, Y, assert_same, compiled, functional, layers

LIBRARY = """
    import json, pathlib, threading
    from zoo.base import keras, layers

    class Lookup(layers.Layer):
        def __init__(self, factors=None, key="a", **options):
            super().__init__(**options)
            self.key, self.cache, self.lock = key, {}, threading.Lock()
            self.dense = layers.Dense(4)
            self.factors = factors
        def call(self, x):
            self.cache[str(len(self.cache))] = 1
            return self.dense(x) * self.factors[self.key]
        def get_config(self):
            return super().get_config() | {"key": self.key}
        def save_assets(self, folder):
            pathlib.Path(folder, "factors").write_text(json.dumps(dict(self.factors)))
        def load_assets(self, folder):
            self.factors = json.loads(pathlib.Path(folder, "factors").read_text())

    class Named(Lookup):
        def __init__(self, factors=None, **options):
            super().__init__(factors, **options)

    class Task(keras.Model):
        def __init__(self, inner):
            super().__init__()
            self.inner, self.generate_function = inner, None
            self.layer_ids = {id(inner)}
        def call(self, x):
            assert id(self.inner) in self.layer_ids
            return self.inner(x)
        def generate(self, x):
            lock = threading.Lock()
            self.generate_function = self.generate_function or (lambda x: lock and self(x))
            return self.generate_function(x)
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    """A package as `pip install --target` leaves it."""
    flavours.script(tmp_path / "tasks.py", LIBRARY)
    (tmp_path / "tasks-1.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("tasks")
    del sys.modules["tasks"]


def test_its_caches_and_ids_are_neither_saved_nor_reported(library, path, tmp_path):
    def make(factor):
        return compiled(library.Task(functional(library.Named({"a": factor}), layers.Dense(2))))

    def fit(model, epochs):
        checkpoint = kerchive.Checkpoint(tmp_path / "run", verbose=False)
        model.fit(X, Y, epochs=epochs, shuffle=False, verbose=0, callbacks=[checkpoint])
        return checkpoint.resumed

    stateful.forget_seeds()
    fit(model := make(2.0), epochs=1)
    model.generate(X)
    assert kerchive.save(model, path).exact
    assert b"cache" not in path.read_bytes()
    other = make(3.0)
    assert not kerchive.restore(other, path).other_settings
    for copy in (kerchive.load(path, trusted="tasks"), other):
        assert_same([copy.predict_on_batch(X)], [model.predict_on_batch(X)])
        assert copy.generate(X).shape == Y.shape
    resumed = fit(make(2.0), epochs=2)
    assert resumed.reasons == ()
