"""What `Run` and `Keep` refuse."""

import os

import pytest

import kerchive
from kerchive import Keep, Run


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: Keep(), "keep=None"),
        (lambda: Keep(last=-1), "whole number"),
        (lambda: Run("r", keep=Keep(best=1, monitor="bleu")).save(1, object()), "mode="),
        (lambda: Run("r", keep=3), "takes a Keep"),
        (lambda: Run("r", filename="a/{step}.h5"), "without a folder"),
        (lambda: Run("r", filename="{step:x}.h5"), "decimal"),
        (lambda: Run("r", filename="{}.h5"), "a field must be"),
        (lambda: Run("r", filename="{step}.keras"), "cannot resume"),
        (lambda: Run("r", filename="one.h5", keep=Keep(best=1)), "put the step in the name"),
        (lambda: Run("r").save(object(), 1), "step must be a whole number"),
        (lambda: Run("r").save(1, object(), metrics={"loss": [1, 2]}), "not a named number"),
    ],
)
def test_bad_arguments_say_what_to_do(tmp_path, monkeypatch, call, advice):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(kerchive.UsageError, match=advice):
        call()
    assert os.listdir() == []
