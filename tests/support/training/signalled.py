"""Scripts that get a signal as they train. Each argument names one, which runs in its own session.

They are forks of one process, which has imported Keras but computed nothing.
"""

import json
import multiprocessing.connection
import os
import signal
import sys
import time
from pathlib import Path

import kerchive
from training import fits, stateful
from zoo.base import IS_KERAS3, keras

STEP = 9


class Slow(stateful.Rows):
    """Once the file `hold` exists, its workers load nothing more, and send the signal."""

    def __init__(self, **options):
        super().__init__(**options)
        self.trainer = os.getpid()

    def __len__(self):
        return 40

    def __getitem__(self, index):
        if os.getpid() != self.trainer and index == STEP and os.path.exists("hold"):
            while not os.path.exists("waiting"):
                time.sleep(0.05)
            time.sleep(0.3)
            # The trainer leads a group of its own: itself and its workers.
            os.killpg(self.trainer, signal.SIGTERM)
        return super().__getitem__(index % 5)


def at_step(action):
    def maybe(batch, logs):
        if batch + 1 == STEP:
            action()

    return keras.callbacks.LambdaCallback(on_batch_end=maybe)


def train(source, action, fit_options=None, **options):
    hold = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: Path("hold").touch())
    callbacks = [hold, at_step(action), kerchive.Checkpoint("run", **options)]
    fits.small().fit(source, shuffle=False, verbose=0, callbacks=callbacks, **fit_options or {})


def group_with_a_pool():
    options = {"workers": 2, "use_multiprocessing": True}
    source, fit_options = (Slow(**options), None) if IS_KERAS3 else (Slow(), options)
    train(source, Path("waiting").touch, fit_options)


def group_with_a_loader():
    import torch

    train(torch.utils.data.DataLoader(Slow(), None, num_workers=2), Path("waiting").touch)


def workers_die_first():
    import torch

    def end():
        for worker in multiprocessing.active_children():
            worker.kill()
        time.sleep(0.5)
        signal.raise_signal(signal.SIGTERM)

    train(torch.utils.data.DataLoader(Slow(), None, num_workers=2), end)


def data_never_comes():
    class Stuck(Slow):
        def __getitem__(self, index):
            if index == STEP:
                signal.raise_signal(signal.SIGTERM)
                time.sleep(600)
            return super().__getitem__(index)

    train(Stuck(), int)


def data_stalls_after_the_signal():
    class Stuck(Slow):
        def __getitem__(self, index):
            if index == STEP:
                time.sleep(600)
            return super().__getitem__(index % 5)

    train(Stuck(), lambda: signal.raise_signal(signal.SIGTERM))


def second_signal():
    def before_step(batch, logs):
        if batch == STEP:
            signal.raise_signal(signal.SIGTERM)
            time.sleep(600)

    waiting = keras.callbacks.LambdaCallback(on_train_batch_begin=before_step)
    stop = at_step(lambda: signal.raise_signal(signal.SIGTERM))
    callbacks = [waiting, stop, kerchive.Checkpoint("run")]
    fits.small().fit(Slow(), shuffle=False, verbose=0, callbacks=callbacks)


def another_signal():
    train(Slow(), lambda: signal.raise_signal(signal.SIGUSR1), signals=[signal.SIGUSR1])


def save_fails():
    Path("run", f"step-{STEP:09d}.h5").mkdir(parents=True)
    train(Slow(), lambda: signal.raise_signal(signal.SIGTERM), verbose=False)


def ctrl_c(presses=1):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        train(Slow(), lambda: [signal.raise_signal(signal.SIGINT) for _ in range(presses)])
    except KeyboardInterrupt:
        os._exit(3 if signal.getsignal(signal.SIGINT) is signal.default_int_handler else 4)


def ctrl_c_twice():
    ctrl_c(2)


def run(name):
    os.setsid()
    os.chdir(name)
    os.dup2(os.open("errors", os.O_WRONLY | os.O_CREAT), 2)
    globals()[name]()


def main(folder, *names):
    os.chdir(folder)
    for name in names:
        os.mkdir(name)
        # It ends when the last process that has it does.
        reading, writing = os.pipe()
        script = multiprocessing.get_context("fork").Process(target=run, args=(name,))
        script.start()
        os.close(writing)
        is_over = bool(multiprocessing.connection.wait([reading], 120))
        if not is_over:
            os.killpg(script.pid, signal.SIGKILL)
        script.join()
        print(json.dumps([name, script.exitcode if is_over else "hang"]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
