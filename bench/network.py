"""Time saves and loads on a store that is slow for each connection, beside plain transfers."""

import argparse
import functools
import os
import random
import sys
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3
import botocore.config
import numpy as np
import s3fs
import slow_link
from boto3.s3.transfer import TransferConfig
from s3 import build
from timing import ratio, spread, timed, wait_for

import kerchive

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from servers import buckets, processes

AT_ONCE = 32
KEY = "model.h5"


def plain_reads(url, size):
    """Read a file as 32 ranges at once, into memory."""
    opener, part = urllib.request.build_opener(urllib.request.ProxyHandler({})), -(-size // AT_ONCE)
    memory = memoryview(np.empty(size, np.uint8))

    def read(start):
        span = {"Range": f"bytes={start}-{min(start + part, size) - 1}"}
        with opener.open(urllib.request.Request(url, headers=span)) as answer:
            return answer.readinto(memory[start : start + part])

    with ThreadPoolExecutor(AT_ONCE) as pool:
        assert sum(pool.map(read, range(0, size, part))) == size


def contenders(model, file, port):
    """The timed actions by name. Each group begins with its peers."""
    options, size = buckets.s3_options(port), file.stat().st_size
    url, part = f"s3://{buckets.BUCKET}/{KEY}", -(-size // AT_ONCE)
    pool = {"max_pool_connections": AT_ONCE}
    fs = s3fs.S3FileSystem(**options, config_kwargs=pool)
    client = boto3.client(
        "s3",
        "us-east-1",
        endpoint_url=options["endpoint_url"],
        aws_access_key_id=options["key"],
        aws_secret_access_key=options["secret"],
        config=botocore.config.Config(signature_version="s3v4", **pool),
    )
    transfer = TransferConfig(multipart_chunksize=part, max_concurrency=AT_ONCE)
    web = client.generate_presigned_url("get_object", {"Bucket": buckets.BUCKET, "Key": KEY})

    def load(source, **given):
        loaded = wait_for(kerchive.load(source, **given))
        np.testing.assert_array_equal(loaded.weights[-2][-1], model.weights[-2][-1])

    saves = {
        "s3fs": lambda: fs.put_file(str(file), url, chunksize=part, max_concurrency=AT_ONCE),
        "boto3": lambda: client.upload_file(str(file), buckets.BUCKET, KEY, Config=transfer),
        "kerchive.save": lambda: kerchive.save(model, url, storage_options=options),
    }
    loads = {
        "plain ranged reads": lambda: plain_reads(web, size),
        "kerchive.load, S3": functools.partial(load, url, storage_options=options),
        "kerchive.load, HTTP": functools.partial(load, web),
        "kerchive.restore, S3": lambda: kerchive.restore(model, url, storage_options=options),
    }
    return saves, loads


def compare(actions, rounds):
    """Print each action's time, and that over the fastest peer's in the same round."""
    times, order = {name: [] for name in actions}, random.Random(0)
    for number in range(rounds + 1):
        for name in order.sample(list(actions), len(actions)):
            seconds, _ = timed(actions[name])
            # The first round warms imports, connections and compilation caches up.
            if number:
                times[name].append(seconds)
    peers = [found for name, found in times.items() if not name.startswith("kerchive")]
    fastest = list(map(min, zip(*peers, strict=True)))
    for name, found in times.items():
        print(f"{name:<24}{spread(found):>22}{ratio(found, fastest):8.2f}x", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keras", default="jax", choices=["jax", "tensorflow", "torch"])
    parser.add_argument("--megabytes", type=int, default=268)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", default=".", help="a folder for the server's data and a copy")
    options = parser.parse_args()
    os.environ.update(processes.CLIENT_ENVIRONMENT)
    model = build(options.megabytes, options.keras)
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder, (port,) = Path(name).absolute(), processes.free_ports(1)
        size = kerchive.save(model, file := folder / KEY).nbytes
        print(f"{size / 1e6:,.0f} MB on {options.keras}. Seconds, and the ratio to the best peer.")
        with buckets.seaweedfs(folder) as server:
            command = [sys.executable, slow_link.__file__, port, server.port]
            with processes.running(command, folder / "link.log", lambda: processes.listens(port)):
                for actions in contenders(model, file, port):
                    compare(actions, options.rounds)


if __name__ == "__main__":
    main()
