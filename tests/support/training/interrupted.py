"""A program that sends itself SIGINT at one point after another of saves and of waits for them."""

import concurrent.futures
import faulthandler
import gc
import signal
import sys
from pathlib import Path

import numpy as np

import flavours
import kerchive
from zoo.base import keras

# Python runs a handler when a function begins and when a call has returned.
EVENTS = ("call", "return", "c_return")
# Every place in the code where threads meet, and a sample of the others.
CLOSELY = (
    *("background.py", "staging.py", "threads.py", "writer.py", "collector.py"),
    *("threading.py", "queue.py", "_base.py"),
)
SAMPLE = 1 if flavours.IS_THOROUGH else 20


def interrupt(action, is_chosen):
    """Run `action`, with SIGINT at the first point that is chosen. Returns whether one was."""
    sent = False

    def watch(frame, event, argument):
        nonlocal sent
        if event in EVENTS and frame.f_code.co_filename != __file__ and is_chosen(frame, event):
            sys.setprofile(None)
            sent = True
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(watch)
        action()
    except BaseException:
        if not sent:
            raise
    finally:
        sys.setprofile(None)
    return sent


def sweep(action, check):
    """Interrupt `action` at each point that it reaches, once. Returns how many there were."""
    seen, count = set(), 0

    def is_new(frame, event):
        point = frame.f_code, frame.f_lasti, event
        is_close = frame.f_code.co_filename.endswith(CLOSELY)
        if is_close:
            point += frame.f_back.f_code, frame.f_back.f_lasti
        if point in seen:
            return False
        seen.add(point)
        return is_close or len(seen) % SAMPLE == 0

    while interrupt(action, is_new):
        count += 1
        check()
    return count


def main(folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    model, array = keras.Sequential(), np.zeros(80_000)
    first, second = Path(folder, "first.h5"), Path(folder, "second.h5")
    options = {"state": {"array": array}, "metadata": {"size": 0}, "durable": False}

    def check():
        faulthandler.dump_traceback_later(120, exit=True)
        array[:] += 1
        # On another thread, which a lock that this one still held would stop.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(kerchive.save_async, model, second, **options).result().result()
        with kerchive.open(second) as archive:
            assert (archive.state["array"] == array[0]).all()
        with kerchive.open(first) as archive:
            assert archive.state["array"].min() == archive.state["array"].max() < array[0]
        assert gc.isenabled()

    def save_with_a_new_layout():
        kerchive.save(model, first, **options | {"metadata": np.zeros(int(array[0]) + 1)})

    def save_twice_and_wait():
        kerchive.save_async(model, first, **options)
        future = kerchive.save_async(model, first, **options)
        future.done()
        future.result()
        concurrent.futures.wait([kerchive.save_async(model, first, **options)])

    for action in (save_with_a_new_layout, save_twice_and_wait):
        action()
        print(sweep(action, check))
    assert kerchive.load(second).layers == []
    # The exit too must get past a future whose lock an interrupted wait has left held.
    interrupt(
        lambda: concurrent.futures.wait([kerchive.save_async(model, second, metadata="last")]),
        lambda frame, event: event == "c_return" and frame.f_back.f_code.co_name == "wait",
    )


if __name__ == "__main__":
    main(sys.argv[1])
