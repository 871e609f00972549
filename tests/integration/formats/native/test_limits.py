"""A file that asks for too much is refused before the memory is taken."""

import json
import resource
import shutil
import zipfile

import h5py
import numpy as np
import pytest

import crafting
import kerchive
from places import OLD_FILES
from zoo.base import assert_same, compiled, functional, keras, layers

pytestmark = pytest.mark.only("torch", "tf_keras")
OLD = OLD_FILES / "tf215_adam.h5"
ROOM = 400 << 20


@pytest.fixture(scope="module")
def model():
    return functional(layers.Dense(2, name="head"))


def assert_refused(path, words, kind=kerchive.LimitError):
    with open("/proc/self/statm") as sizes:
        data = int(sizes.read().split()[5]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (data + ROOM, before[1]))
    try:
        with pytest.raises(kind, match=words):
            kerchive.load(path)
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def nest(depth, wrap):
    found = None
    for _ in range(depth):
        found = wrap(found)
    return found


def many_tensors(manifest):
    empty = {"dtype": "bool", "shape": [0], "nbytes": 0}
    manifest["tensors"] |= dict.fromkeys(map(str, range(500_001)), empty)


def wide_layer(manifest):
    crafting.instance_of(manifest, "Dense")["config"]["items"]["units"] = 10**9


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda m: m.update(metadata="x" * (129 << 20)), "the manifest has 135"),
        (lambda m: m.update(metadata=nest(600, lambda x: [x])), "nests deeper"),
        (many_tensors, "lists 500,003 tensors"),
        (wide_layer, "builds 4,000,000,000 values"),
    ],
)
def test_a_manifest_past_a_limit(model, path, edit, words):
    kerchive.save(model, path, durable=False)
    with crafting.editing(path) as manifest:
        edit(manifest)
    assert_refused(path, words)


def test_brackets_and_quotes_in_text_are_not_nesting(model, path):
    metadata = ['\\"[' * 2000, "\\", "{" * 2000, nest(200, lambda x: [x])]
    kerchive.save(model, path, metadata=metadata)
    assert kerchive.open(path).metadata == metadata


def test_what_could_not_be_read_is_not_written(model, path):
    kerchive.save(model, path, metadata="good")
    for metadata in "x" * (129 << 20), nest(260, lambda x: [x]):
        with pytest.raises(kerchive.UnsavableError):
            kerchive.save(model, path, metadata=metadata)
    assert kerchive.open(path).metadata == "good"


@pytest.mark.only("torch")
def test_old_files_past_a_limit(model, path):
    shutil.copyfile(OLD, path)
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        config["config"]["layers"][-1]["config"]["units"] = 10**9
        file.attrs["model_config"] = json.dumps(config)
    assert_refused(path, "the architecture builds")
    with h5py.File(path, "r+") as file:
        file.attrs["model_config"] = "[" * 100_000
    assert_refused(path, "nests deeper")
    with h5py.File(path, "w") as file:
        file.create_dataset("vars/0", (10**6, 10**6), "float32", chunks=(10, 10))
    assert_refused(path, "larger than the bytes", kerchive.FormatError)
    with h5py.File(path, "w") as file:
        file["vars/0"] = np.ones(1 << 20, "uint8")
        file["vars"].update({str(n): file["vars/0"] for n in range(1, 1000)})
    assert_refused(path, "unpack to more")
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("config.json", "{}")
        archive.writestr("model.weights.h5", bytes(200 << 20))
    assert_refused(path, "unpack to more")


@pytest.mark.filterwarnings("ignore::kerchive.FormatWarning")
@pytest.mark.parametrize("classes", [5000, 8500])
def test_an_archive_with_a_large_metric_loads(classes, tmp_path):
    model = compiled(functional(layers.Dense(2)), metrics=[keras.metrics.MeanIoU(classes)])
    kerchive.save(model, path := tmp_path / "a.keras", durable=False)
    assert path.stat().st_size < (100_000 if classes == 5000 else 10_000_000)
    for load in kerchive.load, keras.models.load_model:
        assert_same(load(str(path)).get_weights(), model.get_weights())


@pytest.mark.only("torch")
def test_an_archive_cannot_ask_for_a_metric_of_any_size(path):
    model = compiled(functional(layers.Dense(2)), metrics=[keras.metrics.MeanIoU(123)])
    model.save(good := path.with_suffix(".keras"))
    with zipfile.ZipFile(good) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as copy:
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(b'classes": 123', b'classes": 12345'))
        copy.writestr("padding", bytes(40 << 20))
    assert_refused(path, "builds 152,399,0")
