"""Edit a file as docs/format.md describes it, with nothing of kerchive's."""

import contextlib
import json

import h5py
import numpy as np
import xxhash


def read_manifest(path):
    with h5py.File(path) as file:
        return json.loads(file["kerchive/manifest"][()].tobytes())


@contextlib.contextmanager
def editing(path):
    manifest = read_manifest(path)
    yield manifest
    text = json.dumps(manifest).encode()
    with h5py.File(path, "r+") as file:
        del file["kerchive/manifest"]
        file["kerchive/manifest"] = np.frombuffer(text, np.uint8)
        file["kerchive"].attrs["manifest_xxh3"] = np.uint64(xxhash.xxh3_64_intdigest(text))
        table = file["kerchive/checksums"]
        seal = xxhash.xxh3_64_intdigest(table[:-1].tobytes(), xxhash.xxh3_64_intdigest(text))
        table[-1] = np.uint64(seal)


def add(manifest, record):
    """Append a record, and return a reference to it."""
    records = manifest["architecture"]["records"]
    records.append(record)
    return {"t": "ref", "id": len(records) - 1}


def symbol(manifest, module, name):
    return add(manifest, {"t": "symbol", "module": module, "name": name})


def instance_of(manifest, name):
    records = manifest["architecture"]["records"]
    return next(r for r in records if r["t"] == "object" and records[r["cls"]]["name"] == name)


def fields(**items):
    return {"t": "dict", "items": items}


def flip(path, offset, bit=0):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ (1 << bit)]))


def offset_of(path, dataset):
    with h5py.File(path) as file:
        return file[dataset].id.get_offset()
