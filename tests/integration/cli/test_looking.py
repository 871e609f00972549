"""inspect, verify and diff, in a process that has no ML framework."""

import re

import numpy as np
import pytest

import kerchive
from cli.terminal import as_json, kerchive_, on_a_terminal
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
    other = network(
        layers.Lambda(lambda x: x if x is not None else x + 1, name=HOSTILE), activation="relu"
    )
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


def test_verify_checks_all_of_a_keras_archive(files):
    (result,) = as_json("verify", files / "a.keras")["results"]
    assert not result["unchecked"]


def test_names_stay_text_on_a_terminal_and_no_color_is_honoured(files):
    coloured = on_a_terminal("inspect", files / "b.h5")
    assert b"\x1b[1m" in coloured and b"\x1b[2J" not in coloured and b"[red]<b>x" in coloured
    assert b"\x1b" not in on_a_terminal("inspect", files / "b.h5", NO_COLOR="1")


def test_diff_reports_layers_and_tensors(files):
    found = as_json("diff", files / "a.h5", files / "b.h5", code=1)
    assert "body: activation was tanh, is relu" in found["architecture"]
    assert any(change.endswith("Lambda added") for change in found["architecture"])
    assert found["changed"]["head/bias"]["largest"] == pytest.approx(2)
    assert found["changed"]["body/bias"]["largest"] == "nan"
    assert "@state/extra" in found["added"] and "head/kernel" not in found["changed"]
    assert any(path.startswith("optimizer/momentums") for path in found["removed"])


def test_diff_pairs_the_tensors_of_two_formats(files):
    across = kerchive.diff(files / "a.h5", files / "a.keras")
    assert across.renamed["head/kernel"] == "layers/dense_1/vars/0" and not across.architecture


def test_a_notebook_gets_tables_with_the_names_as_text(files, tmp_path):
    model, run = network(), kerchive.Run(tmp_path / "run")
    saved = run.save(1, model, metrics={HOSTILE: 0.25})
    body_alone = functional(layers.Dense(3, name="body"))
    restored = kerchive.restore(body_alone, files / "b.h5", strict=False)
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


def test_a_notebook_gets_a_diff_under_plain_headings(files):
    page = kerchive.diff(files / "a.h5", files / "b.h5")._repr_html_()
    assert re.findall(r"<th\b[^>]*>(.*?)</th>", page) == ["Change", "Path", "Details"]
