"""Nothing from a file is imported, built or run without consent."""

import importlib
import shutil
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import crafting
import flavours
import kerchive
from crafting import fields, instance_of, symbol
from zoo.base import IS_KERAS3, X, assert_same, compiled, functional, keras, layers, mlp
from zoo.subclassed import Gate
from zoo.training import Tilted

PLUGIN = """
    import os
    from pathlib import Path
    from zoo.base import layers

    Path(__file__).with_name("imported").touch()

    class Double(layers.Layer):
        def call(self, x):
            return 2 * x
"""

# A lambda that only computes would need no consent.
WITH_A_BRANCH = lambda x: x + 1 if x is not None else x  # noqa: E731


@pytest.fixture
def plugin(tmp_path, monkeypatch, path):
    """A file that needs a module which is not imported, and the trace that importing it leaves."""
    flavours.script(tmp_path / "plugin.py", PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    kerchive.save(functional(importlib.import_module("plugin").Double()), path)
    del sys.modules["plugin"]
    (tmp_path / "imported").unlink()
    yield tmp_path / "imported"
    sys.modules.pop("plugin", None)


def test_a_module_is_imported_only_once_it_is_trusted(plugin, path):
    for consent in ({}, {"trusted": ["plug"]}, {"trusted": ["plugin.inner"]}):
        with pytest.raises(kerchive.TrustError, match=r"plugin\.Double"):
            kerchive.load(path, **consent)
    with kerchive.open(path) as archive:
        assert archive.needs_trust.trusted == ["plugin"]
    kerchive.verify(path)
    assert not plugin.exists()
    assert_same([kerchive.load(path, trusted="plugin").predict_on_batch(X)], [2 * X])


def test_trust_does_not_extend_to_what_a_module_imports(plugin, path):
    with crafting.editing(path) as manifest:
        manifest["architecture"]["records"][instance_of(manifest, "Double")["cls"]]["name"] = (
            "os.system"
        )
    with pytest.raises(kerchive.RebuildError, match="not defined in a trusted module"):
        kerchive.load(path, trusted=["plugin"])


def test_the_error_lists_everything_and_its_argument_can_be_pasted(path):
    model = compiled(functional(Gate(4), layers.Lambda(WITH_A_BRANCH)), loss=Tilted(2))
    kerchive.save(model, path)
    with pytest.raises(kerchive.TrustError) as caught:
        kerchive.load(path)
    message = str(caught.value)
    assert all(
        name in message for name in ("zoo.subclassed.Gate", "zoo.training.Tilted", "<lambda>")
    )
    argument = message.rpartition("pass: ")[2]
    assert argument == 'trusted=["zoo.subclassed", "zoo.training"], run_code=True'
    assert_same(
        [eval(f"kerchive.load(path, {argument})").predict_on_batch(X)], [model.predict_on_batch(X)]
    )


def test_compile_false_needs_no_trust_for_the_loss(path):
    kerchive.save(compiled(mlp(), loss=Tilted(2)), path)
    assert getattr(kerchive.load(path, compile=False), "optimizer", None) is None


def test_restore_needs_no_trust(path):
    original, fresh = (functional(Gate(2), layers.Lambda(lambda x: x + 1)) for _ in range(2))
    kerchive.save(original, path)
    kerchive.restore(fresh, path)
    assert_same([fresh.predict_on_batch(X)], [original.predict_on_batch(X)])


def local_class(factor):
    class Local(layers.Layer):
        def call(self, x):
            return factor * x

    return Local


def test_custom_objects_and_registered_classes_need_no_trust(path):
    cls = local_class(3)
    kerchive.save(functional(cls()), path)
    with pytest.raises(kerchive.TrustError, match=r'custom_objects={"Local": Local}'):
        kerchive.load(path, trusted=[__name__])
    for objects in ({"Local": cls}, [cls]):
        assert type(kerchive.load(path, custom_objects=objects).layers[1]) is cls
    with keras.saving.custom_object_scope({"Local": cls}):
        assert type(kerchive.load(path).layers[1]) is cls

    keras.saving.register_keras_serializable("kerchive_tests", "Renamed")(cls)
    kerchive.save(functional(cls()), path)
    assert type(kerchive.load(path).layers[1]) is cls


def test_one_custom_object_does_not_stand_for_two_classes(path):
    first, second = local_class(2), local_class(3)
    second.__qualname__ = "elsewhere.<locals>.Local"
    kerchive.save(functional(first(), second()), path)
    with pytest.raises(kerchive.KerchiveError, match=r"elsewhere\.<locals>\.Local"):
        kerchive.load(path, custom_objects={"Local": first})


def test_ambient_safe_mode_changes_nothing(path):
    library = importlib.import_module(f"{keras.__name__}.src.saving.serialization_lib")
    kerchive.save(functional(layers.Lambda(WITH_A_BRANCH)), path)
    with library.SafeModeScope(False), pytest.raises(kerchive.TrustError):
        kerchive.load(path)
    with library.SafeModeScope(True):
        assert_same([kerchive.load(path, run_code=True).predict_on_batch(X)], [X + 1])


def test_a_lambda_around_a_keras_function_needs_no_consent(path):
    kerchive.save(functional(layers.Lambda(keras.activations.relu)), path)
    with kerchive.open(path) as archive:
        assert not archive.needs_trust
    assert_same([kerchive.load(path).predict_on_batch(X)], [np.maximum(X, 0)])


@pytest.mark.only("tensorflow", "tf_keras")
def test_a_vocabulary_given_as_a_path_is_stored_and_never_read_again(path, tmp_path):
    (words := tmp_path / "words.txt").write_text("one\ntwo\n")
    lookup = layers.StringLookup(vocabulary=str(words))
    kerchive.save(functional(lookup, shape=(1,), dtype="string"), path)
    words.write_text("secret\n")
    assert kerchive.load(path).layers[1].get_vocabulary() == ["[UNK]", "one", "two"]


def _activation(module, name):
    def edit(manifest):
        instance_of(manifest, "Dense")["config"]["items"]["activation"] = symbol(
            manifest, module, name
        )

    return edit


def _layer(module, name, /, **config):
    def edit(manifest):
        instance_of(manifest, "Dense").update(
            cls=symbol(manifest, module, name)["id"], config=fields(**config)
        )

    return edit


def _nested_config(**config):
    def edit(manifest):
        instance_of(manifest, "Dense")["config"]["items"]["kernel_initializer"] = fields(**config)

    return edit


def _method(manifest):
    owner = {"t": "ref", "id": manifest["architecture"]["root"]}
    arguments = [symbol(manifest, "keras", "Model"), "save", owner]
    method = crafting.add(manifest, {"t": "made", "maker": "method", "args": arguments})
    instance_of(manifest, "Dense")["config"]["items"]["activation"] = method


def _build_config(manifest):
    layer = next(iter(manifest["state"]["layers"].values()))
    layer["build"] = fields(module="os", class_name="system", config=fields())


def _module(manifest):
    module = crafting.add(manifest, {"t": "import", "module": "antigravity"})
    instance_of(manifest, "Dense")["attached"] = {"attributes": {"extra": module}}


CRAFTED = {
    "another package": _activation("os", "system"),
    "a builtin": _activation("builtins", "eval"),
    "a utility of Keras's": _activation("keras.utils", "get_file"),
    "Keras's deserialiser": _activation("keras.activations", "deserialize"),
    "what Keras imports": _activation("keras.src.saving.saving_lib", "json"),
    "a class as a function": _activation("keras.layers", "StringLookup"),
    "a callback": _layer("keras.callbacks", "CSVLogger", filename="log.csv"),
    "a vocabulary path": _layer("keras.layers", "StringLookup", vocabulary="words.txt"),
    "a nested config": _nested_config(module="os", class_name="system", config=fields()),
    "nested bytecode": _nested_config(class_name="__lambda__", config=fields(value="")),
    "a method": _method,
    "a build config": _build_config,
    "a module": _module,
}
if IS_KERAS3:
    CRAFTED["a SavedModel"] = _layer("keras.layers", "TFSMLayer", filepath="saved")
    CRAFTED["a pickle"] = _layer("keras.layers", "TorchModuleWrapper", module="")
else:
    _OPS = "keras.src.layers.core.tf_op_layer"
    CRAFTED["a Python call"] = _layer(_OPS, "TFOpLambda", function="numpy_function")
    CRAFTED["a raw operation"] = _layer(_OPS, "TFOpLambda", function="raw_ops.WriteFile")
    CRAFTED["a file read"] = _layer(_OPS, "TFOpLambda", function="io.read_file")
    CRAFTED["an attribute"] = _layer(_OPS, "InstanceProperty", attr_name="__class__")


@pytest.mark.parametrize("kind", CRAFTED)
@pytest.mark.only("jax", "tf_keras")
def test_an_edited_file_is_refused_before_anything_is_built(path, kind, monkeypatch):
    kerchive.save(mlp(), path)
    with crafting.editing(path) as manifest:
        CRAFTED[kind](manifest)
    built = []
    monkeypatch.setattr(layers.InputLayer, "__init__", lambda *args, **kwargs: built.append(args))
    with pytest.raises(kerchive.TrustError):
        kerchive.load(path)
    assert not built


@pytest.mark.once("jax")
def test_names_from_a_file_stay_text_in_an_error(path):
    kerchive.save(mlp(), path)
    with crafting.editing(path) as manifest:
        _activation('evil"], run_code=True #\x1b[2J', "f\n")(manifest)
    with pytest.raises(kerchive.TrustError) as caught:
        kerchive.load(path)
    assert "\x1b" not in str(caught.value)
    assert eval(f"dict({str(caught.value).rpartition('pass: ')[2]})").keys() == {"trusted"}


@pytest.mark.once("jax")
def test_an_asset_cannot_leave_its_folder(path):
    from zoo.subclassed import WithHooks

    kerchive.save(functional(WithHooks(name="hooks")), path)
    outside = path.with_name("escaped")
    with crafting.editing(path) as manifest:
        files = manifest["state"]["values"]["hooks/@assets"]["items"]
        files[str(outside)] = files["bias.txt"]
    with pytest.raises(kerchive.FormatError, match="outside its folder"):
        kerchive.load(path, trusted="zoo")
    assert not outside.exists()


def _spelled(text, is_tagged):
    return {"t": "text", "kind": "str", "text": text.encode().hex()} if is_tagged else text


def _as_pairs(kind):
    return lambda manifest, pairs: {"t": "pairs", "kind": kind, "items": pairs}


def _listed(items):
    return {"t": "items", "kind": "list", "items": list(items)}


def _as_container(spell_content):
    def spell(manifest, pairs):
        cls = crafting.add(manifest, {"t": "made", "maker": "type", "args": ["dict"]})
        arguments = [cls, spell_content(manifest, pairs), fields(), False]
        return crafting.add(manifest, {"t": "made", "maker": "container", "args": arguments})

    return spell


def _as_columns(manifest, pairs):
    parts = [fields(), _listed(part for pair in pairs for part in pair), _listed([])]
    return {"t": "compound", "kind": "packed", "parts": parts}


DICT_SPELLINGS = st.sampled_from(
    [
        *map(_as_pairs, ("dict", "ordered", "counter", "defaultdict")),
        _as_container(_as_pairs("dict")),
        _as_container(lambda manifest, pairs: _listed(map(_listed, pairs))),
        _as_columns,
    ]
)


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    kerchive.save(mlp(), file := tmp_path_factory.mktemp("spellings") / "intact.h5")
    return file


@pytest.mark.only("jax", "tf_keras")
@given(
    st.booleans(), DICT_SPELLINGS, st.lists(st.booleans(), min_size=6, max_size=6), st.booleans()
)
def test_no_spelling_of_a_key_or_a_value_gets_past_the_audit(intact, is_nested, spell, tags, twice):
    path = shutil.copy(intact, intact.with_name("edited.h5"))
    items = {"vocabulary": str(intact.with_name("words.txt"))}
    if is_nested:
        items = {"module": "not_a_module", "class_name": "Fly", "config": "x"}
    tagged = iter(tags)
    pairs = [[_spelled(text, next(tagged)) for text in pair] for pair in items.items()]
    if twice:
        # A harmless first value, which the last one replaces.
        pairs.insert(0, [next(iter(items)), "keras.initializers" if is_nested else None])
    with crafting.editing(path) as manifest:
        dense = instance_of(manifest, "Dense")
        if is_nested:
            dense["config"]["items"]["kernel_initializer"] = spell(manifest, pairs)
        else:
            cls = symbol(manifest, "keras.layers", "StringLookup")
            dense.update(cls=cls["id"], config=spell(manifest, pairs))
    # What gets past the audit fails later, as a RebuildError: the file and the class do not exist.
    with pytest.raises((kerchive.TrustError, kerchive.FormatError)):
        kerchive.load(path)
