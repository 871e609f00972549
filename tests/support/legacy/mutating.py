"""Change the bytes of each kind of artifact at random: `mutating FOLDER COUNT`.

Every read must end within its time and memory, and any error must be one of ours.
"""

import contextlib
import faulthandler
import random
import resource
import shutil
import sys
import zlib
from pathlib import Path
from unittest import mock

import numpy as np

import kerchive
from legacy import packed

SECONDS, MORE_BYTES = 20, 2 << 30


def _write_all(folder):
    """Write the artifacts. Each comes with the pattern of the files in it that are parsed."""
    shutil.copytree(packed.CHECKPOINT, folder / "checkpoint")
    shutil.copytree(packed.SAVED_MODEL, folder / "saved_model")
    (folder / "tfjs").mkdir()
    packed.write_tfjs(folder / "tfjs", "uint8")
    beside = {"model": packed.Reduced(packed.archive()), "scale": np.ones(3)}
    single = {
        "model.yaml": packed.YAML.encode(),
        "beside.pkl": packed.pickled(beside, 2),
        "state.pkl": packed.pickled(packed.Reduced(state=packed.state_of_2_2(4))),
        "tar.pkl": packed.pickled(packed.Reduced(packed.tar())),
        "packed.joblib": zlib.compress(packed.pickled(beside)),
    }
    for name, content in single.items():
        (folder / name).write_bytes(content)
    folders = {"checkpoint": "checkpoint/*", "saved_model": "saved_model/**/*.*"}
    return folders | {"tfjs": "tfjs/*.json"} | {name: name for name in single}


def _mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 3, 8])):
        # Most of the structure is at the two ends.
        reach = min(len(data), rng.choice([400, len(data)]))
        at = rng.choice([rng.randrange(reach), len(data) - 1 - rng.randrange(reach)])
        other, length = rng.randrange(len(data)), rng.choice([1, 1, 4, 40])
        odd = rng.choice([b"\xff" * length, bytes(length), rng.randbytes(length), b"9" * length])
        data[at : at + rng.choice([length, length, 0])] = rng.choice([odd, data[other:][:length]])
    return data


def _read(source):
    with contextlib.suppress(kerchive.KerchiveError):
        with kerchive.open(source) as archive:
            str(archive), archive.layers
            for path in archive.tensors:
                archive.tensors[path]
        return "read"
    return "refused"


def fuzz(folder, count):
    """Yield the outcome of each of `count` trials of each artifact."""
    for name, pattern in _write_all(folder).items():
        files = sorted(folder.glob(pattern))
        for seed in range(count):
            rng = random.Random(seed)
            file = rng.choice(files + [f for f in files if f.suffix == ".index"] * 9)
            whole = file.read_bytes()
            file.write_bytes(_mutated(whole, rng))
            faulthandler.dump_traceback_later(SECONDS, exit=True)
            # With every checksum right, so that the parsers behind them are reached.
            with mock.patch("kerchive.legacy.readers.tensorflow.table.masked", lambda _: mock.ANY):
                yield _read(folder / name)
            faulthandler.cancel_dump_traceback_later()
            file.write_bytes(whole)


if __name__ == "__main__":
    limit = int(Path("/proc/self/statm").read_text().split()[0]) * 4096 + MORE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    outcomes = list(fuzz(Path(sys.argv[1]), int(sys.argv[2])))
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    print(outcomes.count("read"), outcomes.count("refused"), grown >> 10)
