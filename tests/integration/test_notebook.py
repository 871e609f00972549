"""The tutorial's notebook, in a Jupyter kernel. `make test-notebook` runs it."""

import shutil

import pytest

import kerchive
from places import ROOT

nbclient = pytest.importorskip("nbclient", reason="Run `make test-notebook`")
nbformat = pytest.importorskip("nbformat")
pytestmark = pytest.mark.only("jax")
FOLDER = ROOT / "examples" / "tutorial"


def test_the_notebook_resumes_and_ranks_its_experiments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    shutil.copy(FOLDER / "prepare.py", tmp_path)
    notebook = nbformat.read(FOLDER / "tutorial.ipynb", as_version=4)
    # With few pictures in place, the notebook draws none.
    notebook.cells.insert(0, nbformat.v4.new_code_cell("import prepare; prepare.main(26)"))
    nbclient.execute(notebook, timeout=600)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)
    assert "Interrupted." in printed and "exact, confirmed by the next step" in printed
    tables = [output.get("data", {}).get("text/html", "") for output in outputs]
    assert any("run-2-" in table for table in tables)
    runs = kerchive.Run("runs/notebook").runs().values()
    assert [len(run.history()["loss"]) for run in runs] == [6, 6]
    assert notebook.cells[-1].outputs[-1].data["text/plain"].strip("'") in (
        "hexagon",
        "square",
        "triangle",
    )
