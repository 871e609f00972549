"""An S3 server that drops connections, or is stopped, in mid-upload."""

import asyncio
import os
import random
import signal

import kerchive
from faults.harness import RIGHT, tally
from servers import buckets, processes, web
from stores import kit


def _uploads(folder, count, upload):
    os.environ.update(processes.CLIENT_ENVIRONMENT)
    with buckets.moto(folder) as server:

        def trial(seed):
            # Only the pauses between retries are cut short.
            asyncio.sleep = lambda delay, *rest: sleep(min(delay, 0.01), *rest)
            store, is_saved = kit.Store("moto", f"{server.url}/faults", server.options), False
            store.save(1)
            try:
                upload(server, store, random.Random(seed))
                is_saved = True
            except kerchive.StoreError:
                pass
            return RIGHT if store.number() >= 1 + is_saved else "lost"

        sleep = asyncio.sleep
        return tally(trial, count, patience=120)


def dropped_connections(folder, _, count):
    def upload(server, store, rng):
        with web.relay(server.port) as relay:
            share = rng.uniform(0.2, 0.9)
            relay.spoil = lambda _: rng.choice(["drop", "cut"]) if rng.random() < share else None
            kit.save(store.url(), 2, kit.LARGE, storage_options=server.options_for(relay.port))

    return _uploads(folder, count, upload)


def stopped_server(folder, _, count):
    def upload(server, store, rng):
        options, pid = server.options | {"request_deadline": 1}, server.process.pid
        try:
            with kit.midway(lambda: os.kill(pid, signal.SIGSTOP), rng.randrange(kit.LARGE)):
                kit.save(store.url(), 2, kit.LARGE, storage_options=options)
        finally:
            os.kill(pid, signal.SIGCONT)

    return _uploads(folder, count, upload)
