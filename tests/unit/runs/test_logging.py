"""What happens is logged at the level INFO, and so is silent unless the user asks."""

import logging

import pytest

import kerchive
from kerchive import Keep, Run
from kerchive.stores import timeouts


def test_saves_and_prunes_are_logged(model, tmp_path, caplog):
    caplog.set_level(logging.INFO, "kerchive")
    run = Run(tmp_path, keep=Keep(last=1))
    run.save(1, model)
    run.save(2, model, background=True).result()
    said = [message.split()[:2] for message in caplog.messages]
    assert said == [
        ["Saved", str(tmp_path / "step-000000001.h5")],
        ["Saved", str(tmp_path / "step-000000002.h5")],
        ["Pruned", "step-000000001.h5"],
    ]


def test_nothing_is_logged_by_default(model, tmp_path, caplog, capfd):
    run = Run(tmp_path, keep=Keep(last=1))
    for step in (1, 2):
        run.save(step, model)
    assert (caplog.messages, *capfd.readouterr()) == ([], "", "")


def test_a_name_cannot_forge_a_line_of_the_log(model, tmp_path, caplog):
    caplog.set_level(logging.INFO, "kerchive")
    kerchive.save(model, tmp_path / "a\nERROR \x1b[31m %s.h5")
    (message,) = caplog.messages
    assert message.isprintable() and "%s" in message


def test_a_retry_is_logged_without_what_the_driver_said(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "kerchive")
    monkeypatch.setattr(timeouts, "FIRST_PAUSE_SECONDS", 0)

    def fail():
        raise ConnectionError("https://host/file?signature=secret")

    with pytest.raises(ConnectionError):
        timeouts.retried(fail, lambda error: True, attempts=2)
    assert caplog.messages == ["Try 1 of 2 failed with ConnectionError. Retrying."]
