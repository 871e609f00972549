"""What a save keeps out of the file: attached data, credentials, and what code does not name."""

import argparse
import dataclasses
import functools
import json
import types

import numpy as np
import pytest

import forks
import kerchive
from zoo.base import X, assert_same, data, functional, keras, layers, variable

SECRET = "-".join(["not", "a", "real", "key"])
ROWS = data(16, 4, seed=5)


def holds(path, mark):
    return (mark.encode() if isinstance(mark, str) else mark.tobytes()) in path.read_bytes()


def predicted_elsewhere(path):
    """What a fresh process predicts for X."""
    program = """if True:
        import sys, numpy, kerchive
        from zoo.base import X
        model = kerchive.load(sys.argv[1], run_code=True)
        numpy.save(sys.argv[1] + ".npy", model.predict_on_batch(X))
    """
    forks.run("-c", program, path)
    return np.load(f"{path}.npy")


class Trainer:
    def __init__(self, model):
        self.model, self.folder = model, "private-folder"
        model.trainer, model.held_out = self, ROWS


class Child(layers.Layer):
    def call(self, x):
        return x * getattr(self, "by_text", 1.0)


class Parent(keras.Model):
    def __init__(self):
        super().__init__()
        self.child, self.dense = Child(), layers.Dense(2)

    def call(self, x):
        return self.dense(self.child(x) + self.child.by_parent * self.dense.on_keras_layer)


class Dynamic(layers.Layer):
    def call(self, x):
        return x * getattr(self, "gain_" + "".join("ab"))


@pytest.mark.parametrize("architecture", [True, False])
def test_attached_data_is_left_out_and_what_the_code_names_stays(path, architecture):
    model = Parent()
    model.child.by_text, model.child.by_parent, model.dense.on_keras_layer = 2.0, 3.0, 0.5
    expected = model.predict_on_batch(X)
    model.child._people = ["ada-lovelace", len]
    model.dense.options = types.SimpleNamespace(who="grace-hopper", rows=ROWS + 1)
    Trainer(model)
    model.extra = types.SimpleNamespace(total=variable(7.0))

    notes = " ".join(kerchive.save(model, path, code=True, architecture=architecture).notes)
    for mark in ROWS, ROWS + 1, "ada-lovelace", "grace-hopper", "private-folder":
        assert not holds(path, mark)
    assert all(name in notes for name in ("held_out", "child/_people", "dense/options", "trainer"))
    assert "by_" not in notes and kerchive.open(path).tensors["extra/total"] == 7
    assert not kerchive.restore(model, path).other_settings and model.held_out is ROWS
    if architecture:
        assert_same([predicted_elsewhere(path)], [expected])


def test_a_class_that_computes_its_attributes_names_keeps_them_all(path):
    (layer := Dynamic()).gain_ab = 4.0
    (model := functional(layer)).class_names = ["tabby"]
    kerchive.save(model, path)
    assert not holds(path, "tabby")
    assert_same([kerchive.load(path, custom_objects=[Dynamic]).predict_on_batch(X)], [4 * X])


@dataclasses.dataclass
class Login:
    user: str
    phrase: str


class Client:
    def __init__(self, password):
        self.password, self.retries = password, 3


class Remote(layers.Layer):
    def __init__(self, api_key, mask_token="-", **options):
        super().__init__(**options)
        self.api_key, self.mask_token, self.client = api_key, mask_token, Client(api_key)
        self.session = {"headers": [{"Authorization": api_key}], "calls": 0}
        self.credentials = Login("ada", api_key)

    def count(self):
        self.session = self.session | {"calls": self.session["calls"] + 1}

    def call(self, x):
        return x


class ConfiguredRemote(Remote):
    def get_config(self):
        return super().get_config() | {"api_key": self.api_key, "mask_token": self.mask_token}


@pytest.mark.parametrize("architecture", [True, False])
@pytest.mark.parametrize("cls", [Remote, ConfiguredRemote])
def test_a_credential_is_not_stored_and_the_live_one_stays(path, cls, architecture):
    (layer := cls(SECRET, name="remote")).count()
    report = kerchive.save(functional(layer), path, architecture=architecture)
    assert not holds(path, SECRET) and layer.api_key == SECRET
    assert "remote/api_key" in str(report) and "remote/client/password" in str(report)

    restored = kerchive.restore(functional(other := cls("another", name="remote")), path)
    assert other.session == {"headers": [{"Authorization": "another"}], "calls": 1}
    assert other.api_key == other.client.password == "another" and not restored.other_settings
    if architecture:
        loaded = kerchive.load(path, custom_objects=[cls, Client]).layers[-1]
        assert (loaded.api_key, loaded.client.password, loaded.mask_token) == (None, None, "-")


class Renaming(layers.Layer):
    def __init__(self, key, **options):
        super().__init__(**options)
        self.api_key, self.address = key, f"https://service.invalid/?k={key}"

    def call(self, x):
        return x


class ConfiguredRenaming(Renaming):
    def get_config(self):
        return super().get_config() | {"key": self.api_key}


@pytest.mark.parametrize("architecture", [True, False])
@pytest.mark.parametrize("cls", [Renaming, ConfiguredRenaming])
def test_a_credential_is_withheld_under_its_other_names_too(path, cls, architecture):
    kerchive.save(model := functional(layer := cls(SECRET)), path, architecture=architecture)
    assert not holds(path, SECRET)
    assert not kerchive.restore(model, path).other_settings and layer.address.endswith(SECRET)


def test_a_credential_in_metadata_or_state_is_stored(path):
    given = {"api_key": SECRET}
    kerchive.save(functional(Child()), path, metadata=given, state={"login": given})
    with kerchive.open(path) as archive:
        assert archive.metadata == archive.state["login"] == given


def scaled(x, hub_token, factor=1.0):
    return x * factor


def test_stored_code_takes_no_credential_along(path):
    whole, access_token = {"gain": 2.0, "nested": {"db_password": SECRET}}, SECRET

    class WithLiterals(layers.Layer):
        API_KEY = "literal-one"

        def call(self, x, password="literal-two"):
            return x

    model = functional(
        layers.Lambda(lambda x: x * len(whole) if access_token != "" else x),
        layers.Lambda(lambda x, api_key=SECRET, *, token=SECRET: x + 1),
        layers.Lambda(functools.partial(scaled, hub_token=SECRET, factor=3.0)),
        layers.Lambda(scaled, arguments={"hub_token": SECRET}),
        WithLiterals(),
    )
    kerchive.save(model, path, code=True)
    assert not any(holds(path, mark) for mark in (SECRET, "literal-one", "literal-two"))
    assert_same([predicted_elsewhere(path)], [model.predict_on_batch(X)])


def test_an_output_that_is_called_token_keeps_its_loss(path):
    inputs = keras.Input((4,), name="secret")
    model = keras.Model({"secret": inputs}, {"token": layers.Dense(2, name="token")(inputs)})
    model.compile("sgd", loss={"token": "mse"}, metrics={"token": ["mae"]})
    assert kerchive.save(model, path).stock_view == "model"
    assert dict(kerchive.load(path).loss) == {"token": "mse"}


def test_a_short_table_that_loses_an_entry_warns(path):
    (layer := Remote(None)).session = {"cat": "Katze", "password": "Passwort"}
    with pytest.warns(kerchive.FormatWarning, match="session/password is stored as None"):
        kerchive.save(functional(layer), path)


class CFG:
    shift, owner = 1.0, "unnamed-one"


NESTED = {"net": {"gain": 2.0, "folder": "unnamed-two"}, "rows": ROWS}


def test_code_takes_only_the_keys_and_fields_that_it_names(path):
    options = argparse.Namespace(offset=np.ones(4, "float32"), host="unnamed-three")
    model = functional(
        layers.Lambda(lambda x: x * NESTED["net"].get("gain", 1) + CFG.shift + ROWS.shape[1]),
        layers.Lambda(lambda x: x + options.offset),
    )
    kerchive.save(model, path)
    assert not holds(path, "unnamed-") and not holds(path, ROWS)
    assert_same([predicted_elsewhere(path)], [model.predict_on_batch(X)])

    options.offset = np.zeros(4, "float32")
    kerchive.restore(model, path)
    assert options.offset.tolist() == [1] * 4 and options.host == "unnamed-three"


def test_code_that_reads_a_field_goes_on_seeing_what_other_code_writes(path):
    shared = types.SimpleNamespace(gain=1.0)

    def double():
        shared.gain *= 2

    model = functional(layers.Lambda(lambda x: x * shared.gain))
    model.double = double
    kerchive.save(model, path)
    (loaded := kerchive.load(path, run_code=True)).double()
    assert loaded.layers[-1].function(1.0) == 2


class InJson(layers.Layer):
    def __init__(self, text, **options):
        super().__init__(**options)
        self.text, self.options = text, json.loads(text)

    def call(self, x):
        return x * self.options["gain"]

    def get_config(self):
        return super().get_config() | {"text": json.dumps(dict(self.options))}


def test_a_config_in_json_loses_only_its_credential(path):
    text = json.dumps({"gain": 2.0, "api_key": SECRET})
    kerchive.save(model := functional(layer := InJson(text)), path)
    assert not holds(path, SECRET)
    assert_same([kerchive.load(path, custom_objects=[InJson]).predict_on_batch(X)], [2 * X])
    assert not kerchive.restore(model, path).other_settings and layer.text == text


class Keys(dict):
    __getattr__ = dict.__getitem__


def test_lengths_indices_defaults_and_getattr_take_no_more_than_they_read(path):
    arguments, files, keys = ["unnamed-one", 2.0], ["unnamed-two"] * 3, Keys(gain=3.0)
    options = argparse.Namespace(a=2.0, host="unnamed-three", rows=ROWS, pair=[ROWS + 1, X[0]])
    model = functional(
        layers.Lambda(lambda x: x * arguments[-1] / len(files) + len(ROWS) * keys.gain),
        layers.Lambda(lambda x: x * getattr(options, "a", 1) + getattr(options, "absent", 5)),
        layers.Lambda(lambda x, c=NESTED: x * c["net"]["gain"] + len(options.rows)),
        layers.Lambda(lambda x: x + options.pair[1]),
    )
    notes = " ".join(kerchive.save(model, path).notes)
    assert not any(holds(path, mark) for mark in ("unnamed-", ROWS, ROWS + 1))
    assert "uses options, so the file holds its 16 bytes" in notes
    assert_same([predicted_elsewhere(path)], [model.predict_on_batch(X)])

    options.pair[1] = np.zeros(4, "float32")
    kerchive.restore(model, path)
    assert_same([*options.pair, options.rows], [ROWS + 1, X[0], ROWS])


def test_a_dataframes_shape_is_stored_without_its_rows(path):
    frame = pytest.importorskip("pandas").DataFrame({"a": ["unnamed-one"], "b": [1]})
    kerchive.save(functional(layers.Lambda(lambda x: x / frame.shape[1])), path)
    assert not holds(path, "unnamed-")
    assert_same([kerchive.load(path, run_code=True).predict_on_batch(X)], [X / 2])


COUNTS = {"calls": 1, "inner": {"calls": 1}}


class Counting(layers.Layer):
    def count(self):
        COUNTS["calls"] += 1
        COUNTS["inner"]["calls"] += 10

    def call(self, x):
        return x


@pytest.mark.parametrize("order", [1, -1])
def test_stored_code_goes_on_sharing_a_dict(path, order):
    reader = layers.Lambda(lambda x: x * COUNTS["calls"] + COUNTS["inner"]["calls"], name="reader")
    model = functional(*[reader, Counting(name="counter")][::order])
    assert "Counting.count may change COUNTS" in str(kerchive.save(model, path, code=True))
    (loaded := kerchive.load(path, run_code=True)).get_layer("counter").count()
    assert loaded.get_layer("reader").function(100) == 211 and COUNTS["calls"] == 1


class Experiment:
    def __init__(self):
        self.weight, self.examples = 2.0, ROWS

    def weighted(self, error):
        return self.weight * error

    def loss(self, y, predicted):
        return self.weighted((y - predicted) ** 2)

    def run(self, model):
        model.fit(self.examples, self.examples)


class Numbered(layers.Layer):
    def __init__(self):
        super().__init__(name="numbered")
        self.client = Client(None)

    def call(self, x):
        return x * getattr(self, f"gain_{self.client.retries}")


def test_data_beside_what_the_code_needs_is_left_out(path):
    (layer := Numbered()).gain_3 = np.full(4, 2.0, "float32")
    (model := functional(layer)).compile("sgd", Experiment().loss)
    layer.x_val, layer.client.y_val = ROWS + 1, ROWS + 2
    model.held_back = {"x": ROWS + 3, "rng": np.random.default_rng(0)}
    report = kerchive.save(model, path)
    assert not any(holds(path, ROWS + n) for n in range(4))
    assert "set from outside: numbered/gain_3." in " ".join(report.notes)
    loaded = kerchive.load(path, custom_objects=[Numbered, Client, Experiment])
    assert_same([loaded.predict_on_batch(X)], [2 * X])
    assert loaded.loss(3.0, 1.0) == 8
    assert loaded.held_back["rng"].random() == model.held_back["rng"].random()
    kerchive.restore(model, path)
    assert_same([model.held_back["x"]], [ROWS + 3])
