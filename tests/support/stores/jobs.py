"""Jobs for other processes. Importing Keras is slow, so one process does, and forks for each."""

import contextlib
import json
import os
import signal
import sys
import threading
import traceback
import warnings

import numpy as np

import kerchive
from stores import kit
from zoo.base import X, keras


def predict(url, options):
    model = kerchive.load(url, storage_options=options)
    return np.asarray(model.predict_on_batch(X)).tolist(), int(model.optimizer.iterations)


def save(url, options, number):
    kit.save(url, number, storage_options=options)


def save_until_killed(url, options):
    with kit.midway(lambda: signal.raise_signal(signal.SIGKILL)):
        kit.save(url, 2, kit.LARGE, storage_options=options)


def _peak_bytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


def memory_of_save(url, options, size):
    """By how much the peak grows, beyond the state that is saved."""
    state = {f"part{number}": np.ones(kit.MB) for number in range(size // (8 * kit.MB))}
    model, before = keras.Sequential(), _peak_bytes()
    kerchive.save(model, url, state=state, storage_options=options)
    return _peak_bytes() - before


def use_across_fork(url, options):
    folder = kerchive.stores.address(url.rpartition("/")[0], options)
    kit.save(url, 1, kit.MB, storage_options=options)
    archive, before = kerchive.open(url, storage_options=options), folder.names()

    def in_child():
        number = archive.state["filler"][-1].item()
        kit.save(f"{url}.child", 2, storage_options=options)
        return number, folder.names()

    return before, _forked(in_child), kit.number_in(f"{url}.child", storage_options=options)


def _forked(action):
    """What `action` returns in a child, or else the name of the signal that ended the child."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            outcome = {"result": action()}
        except BaseException:
            outcome = {"error": traceback.format_exc()}
        os.write(writing, json.dumps(outcome).encode())
        os._exit(0)
    os.close(writing)
    watchdog = threading.Timer(180, os.kill, (child, signal.SIGTERM))
    watchdog.start()
    status = os.waitpid(child, 0)[1]
    watchdog.cancel()
    with open(reading) as pipe:
        if os.WIFSIGNALED(status):
            return signal.Signals(os.WTERMSIG(status)).name
        outcome = json.loads(pipe.readline())
    if "error" in outcome:
        raise RuntimeError(outcome["error"])
    return outcome["result"]


def _serve(name, arguments, environment):
    def job():
        os.environ.update(environment)
        with contextlib.redirect_stdout(sys.stderr):
            return globals()[name](*arguments)

    try:
        return {"result": _forked(job)}
    except RuntimeError as error:
        return {"error": str(error)}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    kit.register()
    for line in sys.stdin:
        print(json.dumps(_serve(*json.loads(line))), flush=True)
