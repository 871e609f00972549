"""One of two workers dies, or runs out of room, while both write one file."""

import functools
import multiprocessing
import os
import random
import resource
import signal
import time

import kerchive
from faults.harness import forked, holds, numbered, tally

_TIMEOUT_SECONDS = 1


class _Pair:
    """A `Cluster` of two processes. Each keeps the other's end open, so a death is only silence."""

    size = 2

    def __init__(self, rank, ends):
        self.rank, self._end = rank, ends[rank]

    def all_gather(self, message):
        if self.rank == 0:
            self._end.send_bytes(message)
            return [message, self._end.recv_bytes()]
        other = self._end.recv_bytes()
        self._end.send_bytes(message)
        return [other, message]


def worker_lost(folder, saver, count):
    """The survivor must end with a clear error, and the last committed version must be whole."""
    saver.save(model := numbered(0), path := folder / saver.file)
    size = path.stat().st_size
    saver.load(path)

    def trial(seed):
        ends, victim, is_killed = multiprocessing.Pipe(), seed % 2, seed % 4 < 2
        chance = random.Random(seed)

        def work(rank, report):
            number, cluster = 0, _Pair(rank, ends)
            try:
                while True:
                    number += 1
                    if number == 3 and rank == victim and not is_killed:
                        room = int(size * (rank + chance.uniform(0.1, 0.9)) / 2)
                        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
                    saved = kerchive.save(
                        numbered(number, model),
                        path,
                        cluster=cluster,
                        timeout=_TIMEOUT_SECONDS + 4 * (number == 1),
                    )
                    report(number if saved.writers == 2 else "not shared")
            except kerchive.KerchiveError:
                report("error")

        first, second = (forked(functools.partial(work, rank)) for rank in range(2))
        with first as one, second as other:
            (child, _), (_, lines) = (other, one) if victim else (one, other)
            seen = [lines.readline().strip()]
            if is_killed:
                time.sleep(chance.uniform(0, 0.05))
                os.kill(child, signal.SIGKILL)
            while seen[-1].isdecimal():
                seen.append(lines.readline().strip())
        if seen[-1] != "error" or len(seen) < 2:
            return f"the survivor ended with {seen[-1] or 'no clear error'}"
        return holds(saver, path, at_least=int(seen[-2]))

    return tally(trial, count)
