"""inspect, verify and diff, in a process that has no ML framework."""

import shutil
import tracemalloc

import numpy as np
import pytest

import crafting
import kerchive
from cli.terminal import as_json, kerchive_, on_a_terminal
from places import OLD_FILES
from zoo.base import X, Y, compiled, functional, layers

pytestmark = pytest.mark.only("torch")
HOSTILE = "[red]<b>x\x1b[2J"


def network(*more, activation="tanh"):
    body = layers.Dense(3, activation, name="body")
    model = functional(body, *more, layers.Dense(2, name="head"), name="x")
    model.name = "net"
    return compiled(model)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    model = network()
    model.train_on_batch(X, Y)
    kerchive.save(model, folder / "a.h5", metadata={"note": HOSTILE, "rate": float("nan")})
    model.save(folder / "a.keras")
    other = network(layers.Lambda(lambda x: x, name=HOSTILE), activation="relu")
    other.set_weights(model.get_weights())
    other.get_layer("head").bias.assign_add(np.array([0.5, -2], "float32"))
    other.get_layer("body").bias.assign(np.array([np.nan, np.inf, 1], "float32"))
    kerchive.save(other, folder / "b.h5", state={"extra": np.ones(3)})
    return folder


def test_inspect_shows_the_tree_and_the_facts_within_80_columns(files):
    shown = kerchive_("inspect", files / "a.h5").stdout
    assert max(map(len, shown.splitlines())) <= 80
    rows = [" ".join(line.split()) for line in shown.splitlines()]
    for row in (
        "Optimizer Adam, after 1 steps",
        "Needs trust nothing",
        "Stock Keras opens the whole model",
        r"Metadata note: [red]<b>x\x1b[2J",
        "body Dense 60 bytes",
        "kernel float32 (4, 3) 48 bytes",
    ):
        assert row in rows


def test_stats_find_what_is_not_finite(files):
    found = as_json("inspect", "--stats", files / "b.h5", code=1)
    expected = {"minimum": 1, "maximum": 1, "nan": 1, "infinite": 1}
    assert expected.items() <= found["tensors"]["body/bias"].items()
    assert found["needs_trust"]["run_code"]
    assert "No value is NaN" in kerchive_("inspect", "--stats", files / "a.h5").stdout


def test_old_files_are_inspected_and_verified_as_far_as_they_can_be(files):
    found = as_json("inspect", OLD_FILES / "tf215_adam.h5")
    assert found["optimizers"]["optimizer"]["class"] == "Adam"
    assert [layer["cls"] for layer in found["layers"]][-2:] == ["Dense", "Dense"]
    assert len(found["layers"][-1]["tensors"]) == 2
    assert not found["needs_trust"]["reasons"]
    old, archive = as_json("verify", OLD_FILES / "tf215_adam.h5", files / "a.keras")["results"]
    assert "no checksums" in old["unchecked"][0] and not archive["unchecked"]


def test_names_stay_text_on_a_terminal_and_no_color_is_honoured(files):
    coloured = on_a_terminal("inspect", files / "b.h5")
    assert b"\x1b[1m" in coloured and b"\x1b[2J" not in coloured and b"[red]<b>x" in coloured
    assert b"\x1b" not in on_a_terminal("inspect", files / "b.h5", NO_COLOR="1")


def test_verify_names_the_damage_and_goes_on_to_the_next_file(files, path):
    shutil.copy(files / "a.h5", path)
    crafting.flip(path, crafting.offset_of(path, "kerchive/tensors/head/kernel"))
    done = kerchive_("verify", path, files / "b.h5", code=1)
    assert "head/kernel" in done.stderr and "is whole" in done.stdout
    assert "head/kernel" in kerchive_("diff", path, files / "a.h5", code=3).stderr


def test_diff_reports_layers_and_tensors(files):
    assert "No differences" in kerchive_("diff", files / "a.h5", files / "a.h5").stdout
    found = as_json("diff", files / "a.h5", files / "b.h5", code=1)
    assert "body: activation was tanh, is relu" in found["architecture"]
    assert any(change.endswith("Lambda added") for change in found["architecture"])
    assert found["changed"]["head/bias"]["largest"] == pytest.approx(2)
    assert found["changed"]["body/bias"]["largest"] == "nan"
    assert "@state/extra" in found["added"] and "head/kernel" not in found["changed"]
    assert any(path.startswith("optimizer/momentums") for path in found["removed"])
    across = kerchive.diff(files / "a.h5", files / "a.keras")
    assert across.renamed["head/kernel"] == "layers/dense_1/vars/0" and not across.architecture


def test_diff_and_stats_take_less_memory_than_one_tensor(tmp_path):
    model, large = network(), np.zeros(60_000_000, "float32")
    for name, last in ("a", 1), ("b", 4):
        large[-1] = last
        kerchive.save(model, tmp_path / name, state={"large": large}, durable=False)
    tracemalloc.start()
    change = kerchive.diff(tmp_path / "a", tmp_path / "b").changed["@state/large"]
    stats = kerchive.open(tmp_path / "b").stats("@state/large")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (change.elements, change.largest, stats.maximum) == (1, 3, 4)
    assert peak < large.nbytes / 2


def test_a_notebook_gets_tables_with_the_names_as_text(files, tmp_path):
    model, run = network(), kerchive.Run(tmp_path / "run")
    saved = run.save(1, model, metrics={HOSTILE: 0.25})
    restored = kerchive.restore(functional(layers.Dense(1)), files / "b.h5", strict=False)
    for shown, words in [
        (kerchive.open(files / "a.h5"), "head/kernel"),
        (run, "&lt;b&gt;"),
        (saved, "Tensors"),
        (restored, "head/kernel"),
        (kerchive.verify(files / "a.h5"), "is whole"),
        (kerchive.diff(files / "a.h5", files / "b.h5"), "&lt;b&gt;"),
    ]:
        page = shown._repr_html_()
        assert "<table>" in page and words in page and "<b>x" not in page
