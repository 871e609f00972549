"""Fixtures that the unit and the integration tests of stores both use."""

import signal

import pytest

from kerchive.stores import timeouts
from servers import processes


@pytest.fixture(autouse=True)
def clients_stay_on_loopback(monkeypatch):
    for name, value in processes.CLIENT_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(timeouts, "FIRST_PAUSE_SECONDS", 0.01)


@pytest.fixture(autouse=True)
def ctrl_c_interrupts():
    """A shell starts its background jobs with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.fixture
def fault(tmp_path, monkeypatch):
    """Sets what the tool does wrong from now on, and gives a function that lists its calls."""

    def set_fault(description):
        (log := tmp_path / "log").write_text("")
        monkeypatch.setenv("TOOL_LOG", str(log))
        monkeypatch.setenv("TOOL_FAULT", description)
        return lambda: log.read_text().split()

    return set_fault
