"""`inspect` shows what a file gives away, and `convert` drops the metadata."""

import numpy as np
import pytest

import kerchive
from cli.terminal import as_json, kerchive_
from kerchive.tools.convert import ConvertOptions, convert
from zoo.base import X, Y, compiled, data, functional, layers

pytestmark = pytest.mark.only("torch")
LABELS = {"first": "shown-label"}


class Labelled(layers.Layer):
    def __init__(self):
        super().__init__(name="labelled")
        self.classes, self.table = ["tabby", "siamese"], np.ones((2, 4), "float32")

    def call(self, x):
        """Clear the screen: \x1b[2J."""
        return x


def network():
    scale = layers.Lambda(lambda x: x * len(LABELS["first"]), name="scale")
    return compiled(functional(scale, Labelled(), layers.Dense(2)))


def test_inspect_lists_texts_arrays_and_code_and_prints_the_source(path):
    state = {"seen": [f"patient-{n}.png" for n in range(60_000)], "rows": X}
    kerchive.save(network(), path, code=True, state=state, metadata={"by": "ada"})
    items = {(item["kind"], item["path"]): item for item in as_json("inspect", path)["contents"]}
    assert items["attribute", "labelled/classes"]["texts"] == ["tabby", "siamese"]
    assert list(items["attribute", "labelled/table"]["arrays"].values()) == ["float32 (2, 4)"]
    assert items["state", "@state/seen"]["texts"] == state["seen"]
    assert items["state", "@state/rows"]["arrays"] == {"@state/rows": "float32 (8, 4)"}
    assert items["metadata", "@metadata/by"]["texts"] == ["ada"]

    brief, full = (kerchive_("inspect", path, *more).stdout for more in ([], ["--source"]))
    assert all(text in brief for text in ("tabby", "patient-0.png", "shown-label", "--source"))
    assert "class Labelled" not in brief and "\nclass Labelled(layers.Layer):\n\n    def" in full
    assert "lambda x: x * len(LABELS['first'])" in full and "\x1b" not in full


def test_inspect_opens_a_checkpoints_packed_settings(tmp_path):
    callbacks = [kerchive.Checkpoint(tmp_path / "run")]
    compiled(functional(layers.Dense(2)), loss="log_cosh").fit(X, Y, callbacks=callbacks, verbose=0)
    items = as_json("inspect", tmp_path / "run")["contents"]
    assert any("log_cosh" in " ".join(x["texts"]) for x in items if x["kind"] == "training")


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_inspect_says_what_a_lambda_of_kerass_names(tmp_path, name):
    functional(layers.Lambda(lambda x: x * len(LABELS), name="scale")).save(tmp_path / name)
    shown = kerchive_("inspect", "--source", tmp_path / name).stdout
    assert "# scale/function" in shown and "bytecode for this Python" in shown and "LABELS" in shown


@pytest.mark.parametrize(
    ("target", "deploy", "dtype"),
    [("a.h5", False, None), ("a.h5", False, "float16"), ("a.h5", True, None)],
    ids=["copy", "rounded", "through keras"],
)
def test_convert_drops_the_metadata_with_its_arrays(path, tmp_path, target, deploy, dtype):
    private, shared = data(9, 3, seed=8), data(5, seed=9)
    metadata = {"by": "ada-lovelace", "rows": private, "shared": shared}
    kerchive.save(functional(layers.Dense(2)), path, metadata=metadata, state={"shared": shared})
    options = ConvertOptions(None, deploy, (), False, None, None, None, None, None, dtype, False)
    convert(str(path), str(tmp_path / target), options, overwrite=False)
    content = (tmp_path / target).read_bytes()
    assert b"ada-lovelace" not in content and private.tobytes() not in content
    with kerchive.open(tmp_path / target) as archive:
        assert archive.metadata == {} and archive.stock_view == "model"
        assert deploy or archive.state["shared"].tolist() == shared.tolist()


def test_the_command_drops_the_metadata_of_a_file_without_a_model(path, tmp_path):
    (model := network()).train_on_batch(X, Y)
    kerchive.save(model.optimizer, path, metadata={"rows": X})
    kerchive_("convert", "--no-metadata", path, target := tmp_path / "a.safetensors")
    assert X.tobytes() not in target.read_bytes() and kerchive.open(target).tensors
