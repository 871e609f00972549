"""Faults while a file is written. What was committed must still be there."""

import errno
import functools
import itertools
import os
import random
import resource
import shutil
import signal
import time
from unittest import mock

import kerchive
from faults.harness import OURS, RIGHT, forked, holds, numbered, tally

_CALLS = ("open", "fsync", "replace", "mkdir", "chmod", "stat", "scandir", "listdir", "unlink")


def _killed(folder, saver, count, source, save):
    # Once before the forks, each of which would otherwise do the imports again.
    saver.save(model := numbered(0), folder / saver.file)
    saver.load(folder / saver.file)

    def work(report):
        for number in itertools.count(1):
            save(numbered(number, model), number, report)

    def trial(seed):
        shutil.rmtree(folder)
        folder.mkdir()
        with forked(work) as (child, lines):
            committed = lines.readline()
            time.sleep(random.Random(seed).uniform(0, 0.06))
            os.kill(child, signal.SIGKILL)
            committed = [committed, *lines][-1]
        return holds(saver, source, at_least=int(committed))

    return tally(trial, count)


def kills(folder, saver, count):
    def save(model, number, report):
        saver.save(model, folder / saver.file)
        report(number)

    return _killed(folder, saver, count, folder / saver.file, save)


def kills_in_the_background(folder, saver, count):
    def save(model, number, report):
        future = kerchive.save_async(model, folder / saver.file)
        future.add_done_callback(lambda done: report(number) if done.result() else None)

    return _killed(folder, saver, count, folder / saver.file, save)


def kills_while_pruning(folder, saver, count):
    run = kerchive.Run(folder, keep=kerchive.Keep(last=1))

    def save(model, number, report):
        run.save(number, model)
        report(number)

    return _killed(folder, saver, count, folder, save)


def _failing(folder, saver, count, fault):
    """A save that returns must have committed, and one that fails must say so clearly."""
    path, model = folder / saver.file, numbered(0)

    def trial(number):
        saver.save(numbered(1, model), path)
        size, is_saved = path.stat().st_size, False
        numbered(2, model)
        try:
            fault(number, size, lambda: saver.save(model, path))
            is_saved = True
        except Exception as error:
            if not saver.is_clear(error):
                return f"unclear error: {error!r}"
        return holds(saver, path, at_least=1 + is_saved)

    return tally(trial, count)


def no_space(folder, saver, count):
    def fault(number, size, save):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, ((size - 1) * number // (count - 1), limits[1]))
        try:
            save()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    return _failing(folder, saver, count, fault)


def _with_calls_failing(save, should_fail):
    made = itertools.count()

    def call(real, *arguments, **options):
        if should_fail(next(made)):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real(*arguments, **options)

    calls = {name: functools.partial(call, getattr(os, name)) for name in _CALLS}
    with mock.patch.multiple(os, **calls):
        save()
    return next(made)


def failing_calls(folder, saver, _):
    """Each call that a save makes to the file system fails: alone, and with all that follow."""
    save = functools.partial(OURS.save, numbered(0), folder / saver.file)
    save()
    total = _with_calls_failing(save, lambda _: False)

    def fault(number, _, save):
        lasts, first = divmod(number, total)
        _with_calls_failing(save, lambda made: made == first or (lasts and made > first))

    return _failing(folder, saver, 2 * total, fault)


def two_writers(folder, saver, count):
    saver.save(model := numbered(0), path := folder / saver.file)

    def trial(seed):
        def write(number, report):
            numbered(number, model)
            time.sleep(random.Random(2 * seed + number).uniform(0, 0.01))
            try:
                saver.save(model, path)
            except Exception:
                return
            report(number)

        saver.save(numbered(1, model), path)
        first, second = (forked(functools.partial(write, number)) for number in (2, 3))
        with first as (_, ones), second as (_, others):
            committed = [*ones, *others]
        outcome = holds(saver, path, at_least=1 + bool(committed))
        return (
            "a save failed"
            if saver.is_ours and outcome == RIGHT and len(committed) < 2
            else outcome
        )

    return tally(trial, count)
