"""Compare a model with recorded results. Run as a program, it does so without TensorFlow."""

import sys
from pathlib import Path

import numpy as np

import kerchive


def assert_close(found, expected, label=""):
    limit = 1e-4 * max(1, np.abs(expected).max(initial=0))
    assert np.shape(found) == expected.shape, label
    np.testing.assert_allclose(np.asarray(found, "float64"), expected, 0, limit, err_msg=label)


def inputs_of(recorded):
    found = [recorded[f"x{n}"] for n in range(sum(key.startswith("x") for key in recorded))]
    return found[0] if len(found) == 1 else found


def predictions(model, recorded):
    import optree

    return optree.tree_leaves(model.predict_on_batch(inputs_of(recorded)))


def assert_predicts(model, recorded):
    found = predictions(model, recorded)
    assert len(found) == sum(key.startswith("y") for key in recorded)
    for number, output in enumerate(found):
        assert_close(output, recorded[f"y{number}"], f"y{number}")


def assert_trains_on(model, recorded):
    model.train_on_batch(inputs_of(recorded), recorded["t0"])
    assert_close(predictions(model, recorded)[0], recorded["next0"], "next0")


def with_references(folder):
    files = (file for file in sorted(Path(folder).iterdir()) if file.suffix != ".npz")
    return [file for file in files if file.with_suffix(".npz").exists()]


if __name__ == "__main__":
    if "--with-tensorflow" in sys.argv:
        sys.argv.remove("--with-tensorflow")
    else:
        sys.modules["tensorflow"] = sys.modules["tf_keras"] = None
    for file in map(Path, sys.argv[1:]):
        assert_predicts(kerchive.load(file), dict(np.load(file.with_suffix(".npz"))))
        print(file.name)
