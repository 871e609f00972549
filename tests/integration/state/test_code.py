"""Stored code, and what cannot be recorded."""

import importlib
import json
import sys
import threading

import numpy as np
import pytest

import crafting
import flavours
import kerchive
from zoo.base import IS_KERAS3, X, assert_same, functional, keras, layers

IMPORT = "import keras" if IS_KERAS3 else "from tensorflow import keras"

HELPERS = """
    import math

    GAIN = math.sqrt(2)
    UNUSED = open(__file__)

    def boost(x):
        return x * GAIN
"""

# Each string is one cell of a notebook; together they are a script.
CELLS = [
    "import collections, dataclasses, enum, functools, sys\nimport numpy as np",
    f"{IMPORT}\nimport kerchive",
    "import helpers\nOFFSET = np.arange(2, dtype='float32')",
    "Point = collections.namedtuple('Point', 'x y')",
    "@dataclasses.dataclass\nclass Config:\n    width: int\n    point: 'NotDefined' = Point(1, 2)",
    "class Mode(enum.Enum):\n    ON = 1\n    OFF = 2",
    """
def logged(method):
    @functools.wraps(method)
    def wrapper(self, x):
        return method(self, x) + 1
    return wrapper
""",
    """
class Base(keras.layers.Layer):
    SCALE = 0.5
    def __init__(self, width, **options):
        super(Base, self).__init__(**options)
        self.width = width
        self.dense = keras.layers.Dense(width)
    def call(self, x):
        return self.dense(x) * (self.SCALE if isinstance(self, Block) else 1)
""",
    "class Block(Base):\n    def call(self, x):\n        return 'an earlier definition'",
    """
@keras.saving.register_keras_serializable("script")
class Block(Base):
    @logged
    def call(self, x):
        return helpers.boost(super().call(x))
    def get_config(self):
        return {**super().get_config(), "width": self.width}
""",
    """
def make(config, factor):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.config, self.mode = config, Mode.ON
            self.block, self.head = Block(config.width), keras.layers.Dense(2)
        def call(self, x):
            shift = self.config.point.y if self.mode is Mode.ON else 0
            return self.head(self.block(x)) * factor + float(OFFSET.sum()) + shift
    return Net()

def loss(y_true, y_pred):
    return helpers.boost((y_true - y_pred) ** 2)
""",
    """
x = np.linspace(0, 1, 32, dtype="float32").reshape(8, 4)
model = make(Config(3), factor=3.0)
model.compile("adam", loss)
model.train_on_batch(x, x[:, :2])
kerchive.save(model, sys.argv[1], code=True)
model.train_on_batch(x, x[:, :2])
np.save(sys.argv[1] + ".npy", model.predict_on_batch(x))
""",
]

NOTEBOOK = """
    import json, sys
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell.instance()
    for cell in json.loads(sys.argv[2]):
        shell.run_cell(cell, store_history=True).raise_error()
"""


@pytest.mark.parametrize("kind", ["script", "notebook"])
@pytest.mark.thorough("jax", "tensorflow", "tf_keras")
def test_code_true_loads_where_the_code_is_not(tmp_path, path, kind, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    (project := tmp_path / "project").mkdir()
    flavours.script(project / "helpers.py", HELPERS)
    program = flavours.script(
        project / "main.py", NOTEBOOK if kind == "notebook" else "\n".join(CELLS)
    )
    flavours.run(program, path, json.dumps(CELLS), path=[project])

    with pytest.raises(kerchive.TrustError, match=r"pass: run_code=True$"):
        kerchive.load(path)
    # Saved again with no code=True: the file is still the only place where the code is.
    kerchive.save(kerchive.load(path, run_code=True), again := tmp_path / "again.h5")
    model = kerchive.load(again, run_code=True)

    x = np.linspace(0, 1, 32, dtype="float32").reshape(8, 4)
    model.train_on_batch(x, x[:, :2])
    assert_same([model.predict_on_batch(x)], [np.load(f"{path}.npy")])
    assert "helpers" not in sys.modules
    assert keras.saving.get_registered_object("script>Block") is None


@pytest.fixture
def module(tmp_path, monkeypatch):
    source = """
        from zoo.base import layers

        class Scale(layers.Layer):
            def call(self, x):
                return x * 2

        add = lambda x: x + 2
    """
    file = flavours.script(tmp_path / "editable.py", source)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("editable"), file
    sys.modules.pop("editable", None)


def test_trusted_code_is_preferred_to_stored_code(module, path):
    kerchive.save(functional(module[0].Scale()), path, code=True)
    loaded = kerchive.load(path, trusted="editable", run_code=True)
    assert type(loaded.layers[1]) is module[0].Scale


def test_source_that_was_edited_after_import_is_never_stored(module, path):
    imported, file = module
    file.write_text(file.read_text().replace("2", "3"))
    with pytest.raises(kerchive.UnsavableError, match="edited since"):
        kerchive.save(functional(imported.Scale()), path, code=True)
    kerchive.save(functional(layers.Lambda(imported.add)), path)
    assert_same([kerchive.load(path, run_code=True).predict_on_batch(X)], [X + 2])


def test_a_class_that_is_gone_is_named(module, path):
    kerchive.save(functional(module[0].Scale()), path)
    del module[0].Scale
    with pytest.raises(kerchive.RebuildError, match=r"editable\.Scale(.|\n)*custom_objects"):
        kerchive.load(path, trusted="editable")


def as_if_from_another_python(path):
    with crafting.editing(path) as manifest:
        manifest["writer"]["python"] = "3.4.0"
    return [record for record in manifest["architecture"]["records"] if record["t"] == "code"]


def test_a_lambda_is_stored_as_source(path):
    offset = 3
    kerchive.save(functional(layers.Lambda(lambda x: x + offset)), path)
    (code,) = as_if_from_another_python(path)
    assert code["source"] == "lambda x: x + offset"
    assert "bytecode" not in code
    assert_same([kerchive.load(path, run_code=True).predict_on_batch(X)], [X + 3])


def test_bytecode_runs_only_under_the_python_that_wrote_it(path):
    kerchive.save(functional(layers.Lambda(eval("lambda x: x * k if k else x", {"k": 4}))), path)
    assert_same([kerchive.load(path, run_code=True).predict_on_batch(X)], [X * 4])
    as_if_from_another_python(path)
    with pytest.raises(kerchive.RebuildError, match=r"bytecode for Python 3\.4"):
        kerchive.load(path, run_code=True)


class Locking(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(2)
        self.helpers = {"guard": threading.Lock()}

    def call(self, x):
        return self.dense(x)


def test_what_cannot_be_recorded_fails_the_save_and_names_the_ways_out(path):
    path.write_bytes(b"the last good file")
    model = keras.Sequential([Locking()])
    model(X)
    with pytest.raises(
        kerchive.UnsavableError, match=r"helpers/guard.*lock.*get_config.*architecture=False"
    ):
        kerchive.save(model, path)
    assert path.read_bytes() == b"the last good file"

    kerchive.save(model, path, architecture=False)
    with pytest.raises(kerchive.UsageError, match="restore"):
        kerchive.load(path)
    kerchive.restore(fresh := keras.Sequential([Locking()]), path)
    assert_same([fresh.predict_on_batch(X)], [model.predict_on_batch(X)])


@pytest.mark.only("torch")
def test_stored_code_finds_our_public_names_where_an_earlier_release_had_them(path):
    keep = kerchive.Keep
    scale = layers.Lambda(lambda x: x * keep(2).last * kerchive.Keep(3).last)
    kerchive.save(functional(scale), path)
    with crafting.editing(path) as manifest:
        manifest["format_version"] = 1
        records = manifest["architecture"]["records"]
        (symbol,) = (r for r in records if r["t"] == "symbol" and r["name"] == "Keep")
        (package,) = (r for r in records if r["t"] == "import" and r["module"] == "kerchive")
        symbol["module"], package["submodules"] = "kerchive.training.keep", ["kerchive.cluster"]
    np.testing.assert_allclose(kerchive.load(path, run_code=True).predict_on_batch(X), X * 6)
