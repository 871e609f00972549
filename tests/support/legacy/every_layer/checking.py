"""Load what `writing.py` wrote, and compare the results: FOLDER [FAMILY or FORMAT...].

As a program, it prints a line of JSON for each variant in each format.
"""

import gc
import json
import os
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

import flavours
import kerchive
from legacy.every_layer.formats import FORMATS
from legacy.every_layer.writing import plain

RIGHT, REFUSED, WRONG, FAILS = "right", "clear error", "wrong", "fails"


class Outcome(NamedTuple):
    family: str
    format: str
    variant: str
    verdict: str
    detail: str = ""


def _difference(found, expected):
    """How an output differs from the recorded one. Empty if it does not."""
    found = plain(np.asarray(found))
    if found.shape != expected.shape:
        return f"the shape {found.shape} for {expected.shape}"
    found, expected = found.astype("float64"), expected.astype("float64")
    limit = 1e-4 * max(1, np.abs(expected[np.isfinite(expected)]).max(initial=0))
    if np.allclose(found, expected, 0, limit, equal_nan=True):
        return ""
    return f"off by {np.nanmax(np.abs(found - expected)):.3g}"


def _predictions(model, recorded):
    import keras

    inputs = [recorded[f"x{n}"] for n in range(len(model.inputs))]
    inputs = [x.astype(object) if x.dtype.kind == "U" else x for x in inputs]
    return keras.tree.flatten(model.predict_on_batch(inputs))


def _verdicts(format, folder, labels, *, is_repeat):
    """The verdict on each variant, and the reason for it. A format may have results of its own."""
    files = (place / "results.npz" for place in (folder, folder.parent))
    recorded = dict(np.load(next(file for file in files if file.exists())))
    try:
        with warnings.catch_warnings(record=True, action="always") as said:
            model = format.load(folder)
    except kerchive.KerchiveError as error:
        return dict.fromkeys(labels, (REFUSED, str(error)))
    if is_repeat and flavours.current() == "tensorflow":
        # Tracing takes most of the time, and the first format has shown that it works.
        model.run_eagerly = True
    try:
        outputs = _predictions(model, recorded)
    except Exception as error:
        # A file that lacks a vocabulary loads, so that the user can set it.
        lost = [str(w.message) for w in said if "vocabulary" in str(w.message)]
        return dict.fromkeys(labels, (REFUSED, lost[0]) if lost else (FAILS, str(error)))
    found = dict.fromkeys(labels, (RIGHT, ""))
    for number, (label, output) in enumerate(zip(labels, outputs, strict=True)):
        if difference := _difference(output, recorded[f"y{number}"]):
            found[label] = WRONG, f"output {number - labels.index(label)} has {difference}"
    return found


def outcomes(folder, formats=FORMATS):
    """The outcomes of the family that is in a folder."""
    family = json.loads((folder / "family.json").read_text())
    found = []
    for key in (key for key in formats if (folder / key).exists()):
        # Keras 3's own layers do not all give the same eagerly, and its references are traced.
        is_repeat = bool(found) and family["generation"] == 2
        verdicts = _verdicts(FORMATS[key], folder / key, family["labels"], is_repeat=is_repeat)
        found += (Outcome(family["name"], key, label, *verdicts[label]) for label in verdicts)
    return found


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    gc.set_threshold(flavours.GC_THRESHOLD)
    root, chosen = Path(sys.argv[1]), sys.argv[2:]
    # Each format of a family gives the same program.
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(root.with_name(f"{root.name}-compiled"))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    folders = [root / name.replace("/", "-") for name in chosen if name not in FORMATS]
    for folder in folders or sorted(root.iterdir()):
        for outcome in outcomes(folder, [key for key in chosen if key in FORMATS] or FORMATS):
            print(json.dumps(outcome), flush=True)
