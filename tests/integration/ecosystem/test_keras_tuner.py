"""A search that is killed, and goes on. `make test-ecosystem` runs it."""

import json
import shutil
import signal

import pytest

import forks

pytest.importorskip("keras_tuner", reason="Run `make test-ecosystem`")
pytestmark = pytest.mark.only("jax", "tensorflow", "torch")


def search(kind, folder):
    return json.loads(forks.run("-m", "training.search", kind, folder, -1).splitlines()[-1])


# An epoch has 6 steps. The first kill is in the first trial, and the last before a trial's first
# periodic checkpoint.
@pytest.mark.parametrize(
    ("kind", "kills"), [("RandomSearch", (5, 17, 6)), ("Hyperband", (5, 20, 8))]
)
def test_a_killed_search_goes_on_in_mid_trial_to_the_same_scores(kind, kills, tmp_path):
    alone = search(kind, tmp_path / "alone")
    for step in kills:
        with forks.start("-m", "training.search", kind, tmp_path / "killed", step) as process:
            _, errors = process.communicate(timeout=600)
        assert process.returncode == -signal.SIGKILL, errors[-3000:]
    resumed = search(kind, tmp_path / "killed")
    assert resumed["found"] == alone["found"] and None not in alone["found"]["scores"].values()
    assert [reasons for _, reasons in resumed["resumes"]] == [[]]
    assert resumed["steps"] <= alone["steps"] - sum(kill - 3 for kill in kills)
    runs = list((tmp_path / "killed").glob("runs/trial_*/execution_*/best.h5"))
    assert len(runs) == (4 if kind == "RandomSearch" else len(alone["found"]["scores"]))


@pytest.mark.only("torch")
def test_a_new_search_does_not_resume_the_last_ones_trials(tmp_path):
    first = search("RandomSearch", tmp_path)
    shutil.rmtree(tmp_path / "untitled_project")
    assert search("RandomSearch", tmp_path) == first
