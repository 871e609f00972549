"""ls and prune."""

import os
import sys

import numpy as np
import pytest

import crafting
import kerchive
from cli.terminal import as_json, kerchive_
from places import TESTS

GOLDEN_RUN = TESTS / "golden/v1/runs/jax-sequence/run"
SCORES = {10: 0.2, 20: 0.9, 30: float("nan"), 40: 0.7, 50: 0.5, 60: 0.6}


@pytest.fixture
def run(model, tmp_path):
    keep = kerchive.Keep(last=9, best=1, monitor="fit", mode="max")
    run = kerchive.Run(tmp_path, keep=keep, filename="model-{step}.h5")
    for step, score in SCORES.items():
        metrics = {"loss": 1 / step, "fit": score}
        run.save(step, model, state={"filler": np.ones(9)}, metrics=metrics, durable=False)
    (tmp_path / "notes.txt").write_text("not the run's")
    return run


def test_ls_marks_the_latest_and_the_best_by_the_runs_own_metric(run, tmp_path):
    lines = kerchive_("ls", tmp_path).stdout.splitlines()
    marks = {line.split()[0]: line.split()[-1] for line in lines[1:7]}
    assert (marks["20"], marks["60"]) == ("best", "latest")
    assert "".join(lines).count("*") == 5 and max(map(len, lines)) <= 80


def test_ls_marks_the_best_by_another_metric(run, tmp_path):
    listed = as_json("ls", tmp_path, "--monitor", "loss")["checkpoints"]
    assert [found["step"] for found in listed if found["best"]] == [60]


def test_ls_says_that_a_folder_has_no_checkpoint(tmp_path):
    assert "no checkpoint" in kerchive_("ls", tmp_path / "absent", code=3).stderr


def test_prune_removes_what_the_dry_run_said_and_nothing_else(run, tmp_path):
    rule = tmp_path, "--best", 1, "--every", 50
    said = as_json("prune", "--dry-run", *rule)["removed"]
    assert [found["step"] for found in said] == [10, 30, 40] and run.steps() == list(SCORES)
    assert "Removed 3 of 6" in kerchive_("prune", *rule).stdout
    assert run.steps() == [20, 50, 60] and (tmp_path / "notes.txt").exists()


def test_prune_keeps_whole_checkpoints_in_place_of_damaged_ones(run, tmp_path):
    for file in tmp_path / "model-60.h5", tmp_path / "model-20.h5":
        crafting.flip(file, crafting.offset_of(file, "kerchive/tensors/@state/filler"))
    assert "damaged" in kerchive_("prune", tmp_path, "--last", 1, "--best", 1).stderr
    assert run.steps() == [20, 40, 50, 60]
    assert as_json("verify", tmp_path, code=1)["results"][0]["damaged"] == [
        "model-20.h5",
        "model-60.h5",
    ]


def test_prune_refuses_a_rule_that_makes_no_sense(run, tmp_path):
    kerchive_("prune", tmp_path, code=2)
    assert "fit" in kerchive_("prune", tmp_path, "--best", 1, "--monitor", "fti", code=2).stderr
    assert run.steps() == list(SCORES)


def test_ls_plots_the_history_of_a_released_run():
    shown = kerchive_("ls", GOLDEN_RUN).stdout
    # Its one checkpoint is from the middle of an epoch, and has no val_loss of its own.
    assert "\nval_loss\n" in shown and shown.count("*") == 2 and "epoch 1" in shown


def test_ls_compares_the_runs_in_a_folder(model, tmp_path):
    for name, losses in {"a": (3, 2), "b/checkpoints": (1, 4), "c": (5, float("nan"))}.items():
        for step, loss in enumerate(losses, 1):
            kerchive.Run(tmp_path / name).save(step, model, metrics={"loss": loss}, durable=False)
    (tmp_path / "logs").mkdir()
    shown = kerchive_("ls", tmp_path).stdout
    ranks = [(row[1], *row[-3:]) for row in map(str.split, shown.splitlines()[1:4])]
    assert ranks == [("b/checkpoints", "4", "1", "1"), ("a", "2", "2", "2"), ("c", "nan", "5", "1")]
    assert "loss in c is not finite, first at step 2" in shown
    assert len(as_json("ls", tmp_path)["runs"]) == 3


def test_a_plot_needs_a_known_format(run, tmp_path):
    assert ".png" in kerchive_("ls", tmp_path, "--plot", tmp_path / "a.doc", code=2).stderr


def test_without_matplotlib_a_plot_names_the_extra_and_a_notebook_has_the_table(
    run, tmp_path, monkeypatch
):
    (tmp_path / "matplotlib.py").write_text("raise ImportError")
    hidden = os.pathsep.join([str(tmp_path), *sys.path])
    done = kerchive_("ls", tmp_path, "--plot", tmp_path / "a.png", code=3, PYTHONPATH=hidden)
    assert "kerchive[plot]" in done.stderr and not (tmp_path / "a.png").exists()
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "<table>" in run._repr_html_() and "<img" not in run._repr_html_()
