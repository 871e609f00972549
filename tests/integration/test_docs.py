"""The `python` blocks of each page run, in order, and so does each public docstring's example."""

import contextlib

import pytest

import kerchive
import manual
from places import ROOT

pytestmark = pytest.mark.only("torch")
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if manual.BLOCK.search(page.read_text())
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run_and_save_something(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = compile("\n".join(manual.BLOCK.findall(page.read_text())), page.name, "exec")
    with contextlib.ExitStack() as patches:
        # A page leaves its patch in force, and later tests need stock Keras.
        patch = kerchive.patch_keras
        monkeypatch.setattr(
            kerchive, "patch_keras", lambda **kw: patches.enter_context(patch(**kw))
        )
        exec(code, manual.setup())
    assert list(tmp_path.rglob("*.h5"))


def test_the_reference_shows_every_public_name():
    assert sorted(manual.documented("kerchive")) == sorted(manual.public(kerchive))


@pytest.mark.parametrize("name", manual.documented("kerchive"))
def test_a_docstrings_example_gives_what_it_shows(name, tmp_path):
    manual.assert_example_runs(getattr(kerchive, name), tmp_path)
