"""Generated training scripts, killed at a generated point and resumed, on every Keras.

One process trains each script to its end, without a Checkpoint and with one, and copies its folder
at the moment of the kill. A fresh process resumes from the copies, and then edits each script.
Run as a program, this is either of the two.
"""

import collections
import contextlib
import dataclasses
import functools
import json
import os
import random
import shutil
import signal
import sys
import traceback
import warnings
from pathlib import Path

import flavours

SAID = "said not exact"
# The same, although it did end bit for bit.
CAUTIOUS = "said not exact, but was"
# The stop came before the first checkpoint or after the last, so the script does not count.
NO_RESUME = "did not resume"
_FEW = 10


def generated_runs(folder, saver, count):
    outcomes = collections.Counter()
    # A few scripts are not worth the start of each Keras, whose resumes the tests cover.
    for flavour in flavours.ALL if count >= _FEW or flavours.IS_THOROUGH else ["torch"]:
        for phase in ("train", "resume"):
            arguments = "-m", "faults.resumes", phase, folder / flavour, 0, count
            with flavours.start(*arguments, flavour=flavour) as process:
                try:
                    output, errors = process.communicate(timeout=120 + 60 * count)
                finally:
                    process.kill()
            assert process.returncode == 0, errors[-6000:]
            for line in output.splitlines():
                if line.startswith(("wrong", "crash")):
                    print(f"  {flavour} {line}", flush=True)
        found = collections.Counter(line.partition(":")[0] for line in output.splitlines())
        print(f"  {flavour:<12}{dict(found.most_common())}", flush=True)
        del found[NO_RESUME]
        outcomes += found
    return outcomes


def _source(pick, flavour):
    """The arguments of `fit` that give it data, and the callbacks that go with those."""
    import kerchive
    from training import fits, hidden, stateful

    def pool():
        return {"x": (source := stateful.Pool()), "callbacks": [stateful.Curriculum(source)]}

    def shards(seed):
        import tensorflow as tf

        def shard(index):
            rows = tf.data.Dataset.from_tensor_slices((fits.X, fits.Y))
            return rows.shard(2, index).shuffle(16, seed=seed)

        return {"x": tf.data.Dataset.range(2).interleave(shard, 2).batch(8)}

    sources = {
        "arrays": lambda: {"x": fits.X, "y": fits.Y, "batch_size": 8},
        "split arrays": lambda: {
            "x": fits.X,
            "y": fits.Y,
            "batch_size": 6,
            "validation_split": 0.2,
        },
        "Batches": lambda: {"x": kerchive.Batches(fits.X, fits.Y, batch_size=8, seed=1)},
        "order": lambda: {"x": fits.Shuffling()},
        "in place": lambda: {"x": fits.ShufflingInPlace()},
        "augmenters": lambda: {"x": stateful.Augmented()},
        "random layer": lambda: {"x": stateful.WithRandomLayer()},
        "wrapped": lambda: {"x": stateful.Wrapping(stateful.Reshuffling())},
        "curriculum": pool,
        **{f"mining {kind}": functools.partial(hidden.mining, kind) for kind in hidden.SAMPLES},
        "generator": lambda: {
            "x": ((fits.X[:8] + n % 5, fits.Y[:8]) for n in range(999)),
            "steps_per_epoch": 6,
        },
    }
    if flavour != "tf_keras":
        sources["threads"] = lambda: {"x": stateful.Reshuffling(workers=2)}
    if flavour in ("jax", "torch"):
        sources["loader"] = lambda: {"x": fits.loader()}
        sources["loader with transform"] = lambda: {"x": stateful.loader()}
    if flavour != "torch":
        sources["tf.data"] = lambda: {"x": fits.dataset().prefetch(2)}
        sources["repeat"] = lambda: {"x": fits.dataset().repeat(), "steps_per_epoch": 4}
        sources["shards"] = lambda: shards(3)
        sources["shards without a seed"] = lambda: shards(None)
        sources["shared shuffle"] = stateful.split_after_shuffle
    name = pick.choice(sorted(sources))
    return name, sources[name]()


def _script(number, at_event, seed):
    """A model, the arguments of `fit` and of its Checkpoint, and all that in words."""
    from training import fits, hidden, stateful
    from zoo.base import FLAVOUR, keras

    pick, calls = random.Random(f"{FLAVOUR} {number}"), keras.callbacks
    fits.seed_everything(seed)
    stateful.seed_globals()
    hidden.reset()
    name, options = _source(pick, FLAVOUR)
    compiled = pick.choice([{}, {}, {}, {"steps_per_execution": 2}, {"run_eagerly": True}])
    has_no_length = name == "generator" or (FLAVOUR == "tf_keras" and name.startswith("shards"))
    if has_no_length or name.startswith("loader"):
        compiled.pop("steps_per_execution", None)
    if name.startswith("loader"):
        # Keras seeds PyTorch only if that is its back end.
        sys.modules["torch"].manual_seed(seed)
    is_tunable = pick.random() < 0.5
    model = stateful.tunable(**compiled) if is_tunable else fits.network(**compiled)
    others = {
        "noise": fits.Noise,
        "meters": stateful.Meters,
        "method": lambda: calls.LearningRateScheduler(stateful.Schedule().step),
        "closure": lambda: calls.LearningRateScheduler(stateful.counting_schedule()),
        "plateau": lambda: calls.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=0.3),
        "stopping": lambda: calls.EarlyStopping("loss", 0.3, 2, restore_best_weights=True),
        "log": lambda: calls.CSVLogger("log.csv", append=pick.random() < 0.5),
        "twin": lambda: stateful.Averaging(stateful.tunable() if is_tunable else fits.network()),
    }
    place = pick.choice(sorted(hidden.PLACES))
    if is_tunable:
        others["retuning"] = lambda: stateful.Retuning(retraces=pick.random() < 0.5)
    if pick.random() < 0.1:
        others |= {"cycle": stateful.Cycling} | (
            {"anneal": stateful.Annealing} if is_tunable else {}
        )
    chosen = pick.sample(sorted(others), pick.randint(0, 4))
    options["callbacks"] = options.get("callbacks", []) + [others[key]() for key in chosen]
    if pick.random() < 0.5:
        chosen.append(place)
        options["callbacks"].append(hidden.Steering(hidden.PLACES[place]()))
    validation = pick.choice([None, "arrays", "sequence"])
    if validation and not {"validation_data", "validation_split"} & options.keys():
        given = fits.VALIDATION if validation == "arrays" else stateful.Reshuffling()
        options |= {"validation_data": given, "validation_freq": pick.choice([1, 1, 2])}
    options |= {"epochs": 5, "shuffle": pick.random() < 0.7 and name != "generator"}
    if name in ("arrays", "order", "loader", "tf.data") and pick.random() < 0.3:
        options["steps_per_epoch"] = pick.choice([2, 3] if FLAVOUR != "tf_keras" else [1])
        options["epochs"] = 5
    saving = pick.choice([{}, {"every_steps": 1}, {"every_steps": 4}, {"every_epochs": 2}])
    saving["background"] = pick.random() < 0.7
    hook = pick.choice(["on_batch_end", "on_batch_end", "on_epoch_begin", "on_epoch_end"])
    last = 2 * options["epochs"] if hook == "on_batch_end" else options["epochs"]
    between = pick.choices(sorted(_BETWEEN_FITS), k=pick.choice([0, 0, 1, 2]))
    last *= (1 + (hook == "on_batch_end")) * (1 + len(between))
    kill = pick.randint(2, last), pick.random() < 0.25
    killer = calls.LambdaCallback(**{hook: lambda *_, **__: at_event(*kill)})
    options["callbacks"].insert(pick.randint(0, len(chosen)), killer)
    shown = {key: value for key, value in options.items() if isinstance(value, int | float)}
    words = f"{name} {chosen} {compiled} {shown} {saving} {between} {hook} {kill}"
    return model, options, saving, between, words


def _compile_anew(model):
    from zoo.base import keras

    model.layers[0].trainable = not model.layers[0].trainable
    model.compile(keras.optimizers.SGD(0.01, 0.5), "mse", run_eagerly=model.run_eagerly)


def _lower_the_rate(model):
    model.optimizer.learning_rate.assign(0.002)


def _evaluate(model):
    from training import fits

    model.evaluate(*fits.VALIDATION, verbose=0)


# What a script or a notebook does before its next `fit`.
_BETWEEN_FITS = {
    "the cell again": lambda model: None,
    "unfreeze": _compile_anew,
    "rate": _lower_the_rate,
    "evaluate": _evaluate,
}


def _fit(number, at_event, *, has_checkpoint=True, edit=None):
    """What each `fit` of a script gives, and how its Checkpoint has resumed."""
    import kerchive
    from training import fits

    model, options, saving, between, words = _script(number, at_event, number + (edit == "seed"))
    if edit == "rate":
        _lower_the_rate(model)
    checkpoint = kerchive.Checkpoint("run", verbose=False, **saving)
    if has_checkpoint:
        options["callbacks"].insert(number % (len(options["callbacks"]) + 1), checkpoint)
    found, resumes = [], []
    for action in ["the cell again", *between]:
        _BETWEEN_FITS[action](model)
        found.append(fits.outcome(model, model.fit(**options, verbose=0)))
        resumes.append(checkpoint.resumed)
    found.append(Path("log.csv").read_text() if Path("log.csv").exists() else "")
    resumed = next((one for one in resumes if one and not one.finished), None)
    # As a text, in which NaN equals NaN.
    return json.dumps(found), resumed, words


def _copy(source, target):
    """What a kill would leave. The writer's thread may be at work meanwhile."""
    while not target.exists():
        try:
            shutil.copytree(source, target)
        except shutil.Error:
            shutil.rmtree(target)


def train(folder, number):
    whole, killed, events = folder / "whole", folder / "killed", []
    whole.mkdir(parents=True)
    (folder / "alone").mkdir()
    os.chdir(folder / "alone")
    (folder / "alone.json").write_text(_fit(number, lambda *_: None, has_checkpoint=False)[0])
    os.chdir(whole)

    def at_event(count, by_signal):
        events.append(None)
        if len(events) == count:
            signal.raise_signal(signal.SIGINT) if by_signal else _copy(whole, killed)

    # Checkpoint saves on Ctrl-C, and then calls this handler, which lets the script train on.
    signal.signal(signal.SIGINT, lambda *_: _copy(whole, killed))
    outcome = _fit(number, at_event)[0]
    _copy(whole, killed)
    (folder / "expected.json").write_text(outcome)


def resume(folder, number):
    import kerchive
    from faults.harness import RIGHT

    os.chdir(folder / "killed")
    outcome, resumed, words = _fit(number, lambda *_: None)
    expected, alone = ((folder / f"{name}.json").read_text() for name in ("expected", "alone"))
    is_same = outcome == expected
    if resumed is None:
        verdict = NO_RESUME if is_same else "wrong"
    elif resumed.exact is not False:
        verdict = RIGHT if is_same else "wrong"
    else:
        verdict = CAUTIOUS if is_same else SAID
    # Threads that load ahead keep some scripts from repeating themselves at all.
    if alone != expected and verdict != SAID and not words.startswith("threads"):
        verdict, words = "wrong", f"with the callback: {words}"
    with contextlib.suppress(kerchive.MismatchError):
        _fit(number, lambda *_: None, edit=("seed", "rate")[number % 2])
        verdict, words = "wrong", f"when edited: {words}"
    print(f"{verdict}: {number} {words} {resumed and dataclasses.astuple(resumed)[1:]}", flush=True)


def main(phase, folder, first, stop):
    warnings.simplefilter("ignore")
    for number in range(int(first), int(stop)):
        try:
            {"train": train, "resume": resume}[phase](Path(folder, str(number)), number)
        except Exception as error:
            traceback.print_exc()
            print(f"crash: {number} {' '.join(repr(error).split())[:300]}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
