"""A save is whole where no thread can start, and where a signal's handler raises as one does."""

import _thread
import gc
import io
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import kerchive

# Large enough for each of a save's threads.
STATE = {"filler": np.arange(3_000_000)}


def save_in_background(*args, **kwargs):
    return kerchive.save_async(*args, **kwargs).result()


@pytest.mark.parametrize("save", [kerchive.save, save_in_background])
def test_a_process_that_can_start_no_thread_writes_the_same_file(
    model, tmp_path, monkeypatch, save
):
    def refuse(*_):
        raise RuntimeError("can't start new thread")

    path = tmp_path / "m.h5"
    kerchive.save(model, path, state=STATE)
    expected = path.read_bytes()
    path.write_bytes(bytes(len(expected)))
    monkeypatch.setattr(_thread, "start_new_thread", refuse)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    save(model, path, state=STATE)
    assert path.read_bytes() == expected


@pytest.mark.parametrize("save", [kerchive.save, save_in_background])
def test_an_error_just_after_a_thread_has_started_is_raised(model, tmp_path, monkeypatch, save):
    path, start, caller = tmp_path / "m.h5", _thread.start_new_thread, threading.get_ident()
    kerchive.save(model, path, state=STATE)
    expected, starts, interrupted = path.read_bytes(), [], None

    def start_and_raise(*args):
        start(*args)
        if threading.get_ident() == caller:
            starts.append(args)
            if len(starts) == interrupted:
                raise RuntimeError("pre-empted")

    monkeypatch.setattr(_thread, "start_new_thread", start_and_raise)
    save(model, path, state=STATE)
    assert starts
    for interrupted in range(1, len(starts) + 1):  # noqa: B007 - `start_and_raise` reads it.
        starts.clear()
        with pytest.raises(RuntimeError, match="pre-empted"):
            save(model, path, state=STATE)
        assert path.read_bytes() == expected
        assert os.listdir(tmp_path) == ["m.h5"]


AT_THE_LAST_COLLECTION = """
import gc, sys, numpy as np, pytest, kerchive, without_keras
without_keras.let_save_take_any_object(pytest.MonkeyPatch())

def save(number):
    state = {"filler": np.full(3_000_000, number)}
    kerchive.save(object(), "plain.h5", state=state)
    kerchive.save_async(object(), "background.h5", state=state).result()

class Trainer:
    def __del__(self):
        save(int(sys.is_finalizing()))

save(0)
trainer = Trainer()
trainer.itself = trainer
gc.collect()
del trainer
"""


def test_a_finaliser_can_save_while_the_interpreter_shuts_down(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = sys.executable, "-c", AT_THE_LAST_COLLECTION
    subprocess.run(command, cwd=tmp_path, env=environment, timeout=120, check=True)
    for name in "plain.h5", "background.h5":
        with kerchive.open(tmp_path / name) as archive:
            np.testing.assert_array_equal(archive.state["filler"], np.ones(3_000_000))


@pytest.mark.parametrize("is_on", [True, False])
def test_a_fork_during_another_threads_save_has_the_collector_as_the_script_set_it(model, is_on):
    writing, forked = threading.Event(), threading.Event()

    class Waiting(io.BytesIO):
        def write(self, content):
            writing.set()
            forked.wait(60)
            return super().write(content)

    saver = threading.Thread(target=kerchive.save, args=[model, Waiting()])
    (gc.enable if is_on else gc.disable)()
    try:
        saver.start()
        assert writing.wait(60) and not gc.isenabled()
        if (child := os.fork()) == 0:
            os._exit(gc.isenabled())
    finally:
        forked.set()
        saver.join()
        gc.enable()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == is_on


FAILING_UNSEEN = """
import atexit, logging.handlers, pathlib

# Registered before kerchive's handler, so they run after it.
atexit.register(lambda: open("early.txt", "a").write("ran"))
held = logging.handlers.MemoryHandler(100, target=logging.FileHandler("log.txt"))
logging.getLogger("own").addHandler(held)
logging.getLogger("own").warning("buffered")

import pytest, kerchive, without_keras
without_keras.let_save_take_any_object(pytest.MonkeyPatch())
pathlib.Path("file").touch()
kerchive.save_async(object(), "file/below.h5")
atexit.register(lambda: open("late.txt", "a").write("ran"))
never_closed = open("notes.txt", "w")
never_closed.write("kept")
print("printed")
"""


def test_a_failure_at_exit_gives_status_1_and_lets_other_handlers_run_once(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = sys.executable, "-c", FAILING_UNSEEN
    ended = subprocess.run(
        command, cwd=tmp_path, env=environment, timeout=120, capture_output=True, text=True
    )
    assert "a save in the background failed" in ended.stderr
    assert (ended.returncode, ended.stdout) == (1, "printed\n")
    found = {path.stem: path.read_text() for path in tmp_path.glob("*.txt")}
    assert found == {"early": "ran", "late": "ran", "log": "buffered\n", "notes": "kept"}


def test_a_copy_that_fails_on_a_helper_thread_fails_the_save(model, tmp_path, monkeypatch):
    def fail(*_):
        raise MemoryError("no room for the copy")

    monkeypatch.setattr(np, "copyto", fail)
    with pytest.raises(MemoryError, match="no room"):
        kerchive.save_async(model, tmp_path / "m.h5", state={"filler": np.ones(100_000)})
    assert not os.listdir(tmp_path)


READING_AT_EXIT = """
import atexit, kerchive

def read():
    with kerchive.open("large.h5") as archive:
        print(archive.state["filler"].sum())

atexit.register(read)
"""


def test_a_large_file_is_read_in_an_exit_handler(model, tmp_path):
    kerchive.save(model, tmp_path / "large.h5", state=STATE)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = sys.executable, "-c", READING_AT_EXIT
    ended = subprocess.run(
        command, cwd=tmp_path, env=environment, timeout=120, capture_output=True, text=True
    )
    assert (ended.stdout, ended.stderr) == (f"{STATE['filler'].sum()}\n", "")
