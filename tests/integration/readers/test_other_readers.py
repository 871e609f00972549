"""Netron, TensorFlow.js's converter and h5dump get from our file what they get from Keras's."""

import importlib.util
import json
import pathlib
import shutil
import subprocess
import sys
import types

import h5py
import pytest

import kerchive
from zoo.base import X, Y, compiled, keras, layers

pytest.importorskip("netron", reason="Run `make test-readers`")
pytestmark = pytest.mark.only("torch", "tf_keras")

# What Netron's page does with a file, apart from drawing it.
SHOW = """
import fs from "fs";
import * as base from "./base.js";
import * as view from "./view.js";
const host = {
    type: "Test", environment: () => null, event() {}, exception(error) { throw error; },
    require: (id) => import(`${id}.js`),
    request: async (file) => fs.readFileSync(file, "utf8"),
    asset: async (file) => fs.readFileSync(file, "utf8"),
};
const shown = [];
for (const name of process.argv.slice(2)) {
    const stream = new base.BinaryStream(new Uint8Array(fs.readFileSync(name)));
    const context = { ...host, identifier: "model.h5", stream };
    const model = await new view.ModelFactoryService(host).open(context);
    shown.push(model.modules[0].nodes.map((node) => [
        node.name,
        node.type.name,
        node.inputs.flatMap((input) => input.value).map((value) => {
            const weight = value.initializer;
            return weight ? [value.name, new base.Tensor(weight).toString()] : value.name;
        }),
    ]));
}
console.log(JSON.stringify(shown));
"""


def folder_of(package):
    return pathlib.Path(importlib.util.find_spec(package).origin).parent


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """Keras's file and ours, by the number of layers."""
    folder, found = tmp_path_factory.mktemp("readers"), {}
    for depth in 2, 12, 150:
        model = keras.Sequential([keras.Input((4,)), *(layers.Dense(2) for _ in range(depth))])
        if depth == 2:
            compiled(model).train_on_batch(X, Y)
        found[depth] = [str(folder / f"{writer}-{depth}.h5") for writer in ("keras", "ours")]
        model.save(found[depth][0])
        kerchive.save(model, found[depth][1], state={"flag": X > 0}, metadata={"note": "hello"})
    return found


@pytest.fixture
def weights_pair(tmp_path):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3), layers.BatchNormalization()])
    model.save_weights(theirs := str(tmp_path / "keras.h5"))
    with kerchive.patch_keras():
        model.save_weights(ours := str(tmp_path / "ours.h5"))
    return theirs, ours


@pytest.fixture(scope="module")
def netron(tmp_path_factory):
    folder = tmp_path_factory.mktemp("netron")
    shutil.copytree(folder_of("netron"), folder, dirs_exist_ok=True)
    (folder / "package.json").write_text('{"type": "module"}')
    (folder / "show.js").write_text(SHOW)

    def show(files):
        command = ["node", "show.js", *files]
        return json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE).stdout)

    return show


@pytest.mark.parametrize("depth", [2, 12, 150])
def test_netron_shows_the_graph_and_the_weights(netron, pairs, depth):
    theirs, ours = netron(pairs[depth])
    assert ours == theirs
    weights = [value for _, _, inputs in ours for value in inputs if isinstance(value, list)]
    assert len(weights) == 2 * depth


@pytest.mark.only("tf_keras")
def test_netron_shows_the_weights_of_save_weights(netron, weights_pair):
    theirs, ours = netron(weights_pair)
    assert ours == theirs
    assert len(ours) == 2


@pytest.fixture
def convert(monkeypatch, tmp_path):
    """What `tensorflowjs_converter --input_format=keras` writes, by the name of each file."""
    # Its converters for other formats import packages that need another TensorFlow.
    for name in "tensorflowjs", "tensorflowjs.converters":
        package = types.ModuleType(name)
        package.__path__ = [str(folder_of("tensorflowjs").parent.joinpath(*name.split(".")))]
        package.__spec__ = importlib.util.find_spec("tensorflowjs")
        monkeypatch.setitem(sys.modules, name, package)
    monkeypatch.setitem(sys.modules, "tensorflowjs.converters.tf_saved_model_conversion_v2", types)
    converter = importlib.import_module("tensorflowjs.converters.converter")

    def converted(file):
        folder = tmp_path / pathlib.Path(file).stem
        converter.convert(["--input_format=keras", file, str(folder)])
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    return converted


@pytest.mark.only("tf_keras")
def test_the_converter_of_tensorflow_js_writes_the_same_files(convert, pairs, weights_pair):
    for theirs, ours in (*pairs.values(), weights_pair):
        assert convert(ours) == convert(theirs)
        assert convert(ours).keys() == {"model.json", "group1-shard1of1.bin"}


@pytest.mark.parametrize("depth", [2, 12, 150])
def test_h5dump_prints_the_same_weights_and_types(pairs, depth):
    def dump(*arguments):
        done = subprocess.run(["h5dump", *arguments], capture_output=True, text=True, check=True)
        assert not done.stderr
        return done.stdout.partition("\n")[2]

    theirs, ours = pairs[depth]
    assert 'DATASET "manifest"' in dump(ours)
    chosen = ["-a", "/model_config", "-a", "/backend", "-a", "/model_weights/layer_names"]
    with h5py.File(theirs) as file:
        for name, group in file["model_weights"].items():
            for weight in group.attrs["weight_names"]:
                chosen += "-d", f"/model_weights/{name}/{weight}"
    assert dump(*chosen, ours) == dump(*chosen, theirs)
