"""inspect, verify and diff, on files that earlier releases wrote."""

import shutil
import tracemalloc

import numpy as np
import pytest

import crafting
import kerchive
from cli.terminal import as_json, kerchive_
from places import GOLDEN_MODELS, OLD_FILES

JAX, TORCH = GOLDEN_MODELS / "v1-jax.h5", GOLDEN_MODELS / "v1-torch.h5"


@pytest.fixture
def damaged(path):
    shutil.copyfile(JAX, path)
    crafting.flip(path, crafting.offset_of(path, "kerchive/tensors/head/kernel"))
    return path


def test_inspect_shows_nested_layers_and_what_needs_trust():
    rows = [" ".join(line.split()) for line in kerchive_("inspect", TORCH).stdout.splitlines()]
    for row in (
        "Optimizer Adam, after 3 steps",
        "Metadata note: golden",
        "Needs trust __main__.build.<locals>.Scaled is code stored in the file",
        "Stock Keras opens the weights alone",
        "inner Sequential 124 bytes",
        "offset float32 (3,) 12 bytes",
    ):
        assert row in rows


def test_inspect_reads_an_old_file():
    found = as_json("inspect", OLD_FILES / "tf215_adam.h5")
    assert found["optimizers"]["optimizer"]["class"] == "Adam"
    assert [layer["cls"] for layer in found["layers"]][-2:] == ["Dense", "Dense"]
    assert len(found["layers"][-1]["tensors"]) == 2
    assert not found["needs_trust"]["reasons"]


def test_verify_says_that_an_old_file_has_no_checksums():
    (result,) = as_json("verify", OLD_FILES / "tf215_adam.h5")["results"]
    assert "no checksums" in result["unchecked"][0]


def test_verify_names_the_damage_and_goes_on_to_the_next_file(damaged):
    done = kerchive_("verify", damaged, TORCH, code=1)
    assert "head/kernel" in done.stderr and "is whole" in done.stdout


def test_diff_names_the_damage(damaged):
    assert "head/kernel" in kerchive_("diff", damaged, JAX, code=3).stderr


def test_diff_finds_nothing_between_a_file_and_itself():
    assert "No differences" in kerchive_("diff", JAX, JAX).stdout


def test_diff_measures_the_change_in_a_tensor():
    with kerchive.open(JAX) as first, kerchive.open(TORCH) as second:
        largest = np.abs(first.tensors["head/kernel"] - second.tensors["head/kernel"]).max()
    change = as_json("diff", JAX, TORCH, code=1)["changed"]["head/kernel"]
    assert change["largest"] == pytest.approx(largest)


def test_diff_and_stats_take_less_memory_than_one_tensor(model, tmp_path):
    large = np.zeros(60_000_000, "float32")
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
