"""A bar for long transfers on a terminal, and silence elsewhere."""

import contextlib
import os
import select
import sys
from concurrent.futures import ThreadPoolExecutor

import kerchive
from kerchive.stores import progress_bar
from stores import kit


def shown_by_transfers(ends, monkeypatch):
    def drain():
        pieces = []
        # A terminal reports its closing as an error.
        with contextlib.suppress(OSError), open(ends[0], "rb", 0) as screen:
            while piece := screen.read(4096):
                pieces.append(piece)
        return b"".join(pieces).decode()

    monkeypatch.setenv("TERM", "xterm")
    with ThreadPoolExecutor(1) as pool:
        shown = pool.submit(drain)
        with open(ends[1], "w") as stream, monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", stream)
            patch.setattr(sys, "stdout", stream)
            kit.save("memory://[red].h5", 1, kit.MB)
            kit.number_in("memory://[red].h5")
            kerchive.verify("memory://[red].h5")
    return shown.result()


def test_a_terminal_shows_long_transfers_and_gets_its_cursor_back(monkeypatch):
    monkeypatch.setattr(progress_bar, "_QUIET_SECONDS", -1)
    shown = shown_by_transfers(os.openpty(), monkeypatch)
    for verb in ("Saving", "Reading", "Checking"):
        assert f"{verb} memory://[red].h5" in shown
    assert " MB" in shown
    assert shown.count("\x1b[?25l") == shown.count("\x1b[?25h")


def test_a_transfer_that_counts_nothing_gets_its_bar_all_the_same(monkeypatch):
    monkeypatch.setattr(progress_bar, "_QUIET_SECONDS", 0.01)
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = os.openpty()
    with open(screen, "rb", 0), open(terminal, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        shown = b""
        with progress_bar.bar("Waiting", None):
            while b"Waiting" not in shown:
                assert select.select([screen], [], [], 60)[0]
                shown += os.read(screen, 4096)


def test_a_terminal_shows_nothing_of_short_transfers(monkeypatch):
    monkeypatch.setattr(progress_bar, "_QUIET_SECONDS", 3600)
    assert shown_by_transfers(os.openpty(), monkeypatch) == ""


def test_a_pipe_gets_nothing_even_when_colour_is_forced(monkeypatch):
    monkeypatch.setattr(progress_bar, "_QUIET_SECONDS", -1)
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert shown_by_transfers(os.pipe(), monkeypatch) == ""
