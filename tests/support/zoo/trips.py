"""The two halves of a round trip. `python -m zoo.trips FOLDER WAY:NAME...` is the second."""

import json
import random
import sys
import traceback
from pathlib import Path

import numpy as np

import kerchive
from zoo import calls, examples, graphs, stateful, subclassed, training
from zoo.base import CASES, FLAVOUR, keras, values

MODULES = (examples, graphs, stateful, subclassed, training)
# Three steps leave every cycle of four in the zoo half done, and the next step completes it.
STEPS = 3


def consent(case):
    return {"trusted": ["zoo", "gradient_accumulator"], "run_code": case.run_code}


def go_on(case, model):
    """What the model predicts, and its weights after two more steps."""
    results = {"predictions": case.predict(model)}
    for number in range(2):
        case.train(model)
        results[f"step {number}"] = values(case.weights(model))
    results["later predictions"] = case.predict(model)
    return results


def write(file, results):
    arrays = {f"{key}/{n}": a for key, items in results.items() for n, a in enumerate(items)}
    np.savez(
        file, **{name: a.astype(bytes) if a.dtype == object else a for name, a in arrays.items()}
    )


def global_random_state():
    states = [random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]]
    if FLAVOUR == "torch":
        import torch

        states.append(torch.get_rng_state().tolist())
    return states


def everything_about(model):
    attributes = [sorted(vars(layer)) for layer in model._flatten_layers()]
    return [a.tobytes() for a in values(model.variables) if a.dtype != object], attributes


def save(name, folder):
    case = CASES[name]
    # With some first weights, Adam turns another back end's rounding into a visible difference.
    random.seed(name)
    model = case.make()
    for _ in range(STEPS):
        case.train(model)
    before = everything_about(model), global_random_state()
    report = kerchive.save(model, folder / f"{name}.h5", durable=False)
    unchanged = before == (everything_about(model), global_random_state())
    write(folder / f"{name}.original.npz", go_on(case, model))
    return {"stock": report.stock_view, "notes": report.notes, "unchanged": unchanged}


def save_and_call(name, folder):
    """Save a trained model, and note its answers to a random order of calls."""
    case = CASES[name]
    model = case.make()
    for _ in range(STEPS):
        case.train(model)
    report = kerchive.save(model, folder / f"{name}.h5", durable=False)
    write(folder / f"{name}.original.npz", calls.answers(case, model, seed=name))
    return {"exact": report.exact, "notes": report.notes}


def loaded(case, file):
    return kerchive.load(file, generators=True, **consent(case))


def load_and_call(case, file):
    return calls.answers(case, loaded(case, file), seed=file.stem)


def restore_and_call(case, file):
    model = case.make()
    if not model.built:
        case.predict(model)
    assert not kerchive.restore(model, file, generators=True).other_settings
    return calls.answers(case, model, seed=file.stem)


def load(case, file):
    return go_on(case, loaded(case, file))


def load_and_save_again(case, file):
    copy = file.with_suffix(".again")
    kerchive.save(loaded(case, file), copy, durable=False)
    return load(case, copy)


def restore(case, file):
    model = case.make()
    # Traced before the restore, and built where the case leaves that to the first call.
    case.predict(model)
    kerchive.restore(model, file, generators=True)
    return go_on(case, model)


def stock(case, file):
    results = {}
    with kerchive.open(file) as archive:
        support = archive.stock_view
    if support is not None:
        model = case.make()
        model(case.x)
        model.load_weights(str(file))
        results["load_weights"] = case.predict(model)
    if support == "model":
        own = (type(layer) for layer in model._flatten_layers())
        known = {cls.__name__: cls for cls in own if "keras" not in cls.__module__}
        results["load_model"] = case.predict(keras.models.load_model(str(file), known))
    return results


WAYS = {"load": load, "again": load_and_save_again, "restore": restore, "stock": stock}
WAYS |= {"loaded": load_and_call, "restored": restore_and_call}


def main(folder, *trips):
    errors = {}
    for way, name in (trip.split(":") for trip in trips):
        try:
            results = WAYS[way](CASES[name], Path(folder, f"{name}.h5"))
            write(Path(folder, f"{name}.{way}.{FLAVOUR}.npz"), results)
        except Exception:
            errors[f"{name}.{way}"] = traceback.format_exc()
    Path(folder, f"errors.{FLAVOUR}.json").write_text(json.dumps(errors))


if __name__ == "__main__":
    main(*sys.argv[1:])
