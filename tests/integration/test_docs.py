"""The `python` blocks of a page run, in order. Those marked `py` need a cluster or a store."""

import contextlib
import re

import pytest

import kerchive
from places import ROOT

BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    p for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(p.read_text())
]


@pytest.mark.only("torch")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run_and_save_something(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = compile("\n".join(BLOCK.findall(page.read_text())), page.name, "exec")
    with contextlib.ExitStack() as patches:
        # A page leaves its patch in force, and later tests need stock Keras.
        patch = kerchive.patch_keras
        monkeypatch.setattr(
            kerchive, "patch_keras", lambda **kw: patches.enter_context(patch(**kw))
        )
        exec(code, {})
    assert list(tmp_path.rglob("*.h5"))
