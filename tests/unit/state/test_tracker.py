"""What changes under an object comes back in a copy of it, or is named. Samples stay out."""

import array
import collections
import dataclasses
import functools
import io
import itertools
import pickle
import random
import textwrap
import types
import weakref

import numpy as np
import pytest

import toy_keras
from kerchive.state import digests
from kerchive.state.tracking import restorer
from kerchive.state.tracking.changes import ObjectState
from kerchive.state.tracking.members import Boundary, RootKind
from kerchive.state.tracking.tracker import Tracker
from kerchive.training.loops import schema

FW = toy_keras.framework()
DATA, CALLBACK = RootKind.DATA, RootKind.CALLBACK


class Thing:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def tracker_of(root, kind):
    tracker = Tracker(FW, root, kind, Boundary())
    tracker.add_new_members()
    return tracker


def stored(tracker):
    data, content = toy_keras.through_a_file(schema.as_data(tracker.state()))
    return schema.from_data(data, ObjectState), content


def resume(script, kind=CALLBACK, again=0):
    """Stop a script after 3 steps, and go on in a new run of it, which has taken `again` steps.

    Returns whether the next 3 steps were the same, what was named, and the checkpoint's bytes.
    """
    root, step = script()
    tracker = tracker_of(root, kind)
    for _ in range(3):
        step()
    state, content = stored(tracker)
    expected = [repr(step()) for _ in range(3)]
    root, step = script()
    tracker = tracker_of(root, kind)
    for _ in range(again):
        step()
    named = [tracker.label(path) for path in restorer.put(tracker, state)]
    return [repr(step()) for _ in range(3)] == expected, named, content


def module(text):
    """A script whose `step` works on what the text defines, in a module of its own."""

    def script():
        scope = {"__name__": "__main__"} | {m.__name__: m for m in MODULES} | {"np": np}
        exec(textwrap.dedent(text), scope)
        return Thing(step=scope["step"]), scope["step"]

    return script


MODULES = array, collections, dataclasses, functools, io, itertools, random, types, weakref
RESTORED = {
    "a global": """
        n = 0
        def step():
            global n
            n += 1
            return n
    """,
    "a global that is set later": """
        def step():
            global n
            try:
                n += 1
            except NameError:
                n = 1
            return n
    """,
    "a global that a helper names": """
        n = [0]
        def bump():
            n[0] += 1
            return n[0]
        def step():
            return bump()
    """,
    "a class attribute": """
        class C:
            n = 1
        def step():
            C.n *= 2
            return C.n
    """,
    "a subclass's own copy": """
        class A:
            n = 0
            def bump(self):
                type(self).n += 1
        class B(A):
            pass
        b = B()
        def step():
            b.bump()
            return (A.n, B.n)
    """,
    "a class method's global": """
        n = 0
        class C:
            @classmethod
            def bump(cls):
                global n
                n += 1
                return n
        def step():
            return C.bump()
    """,
    "a closure": """
        def make():
            n = 0
            def step():
                nonlocal n
                n += 1
                return n
            return step
        step = make()
    """,
    "a default": """
        def step(seen=[]):
            seen.append(len(seen))
            return seen
    """,
    "a cached generator": """
        @functools.cache
        def rng():
            return np.random.default_rng(1)
        def step():
            return rng().random()
    """,
    "a bounded cache of counters": """
        @functools.lru_cache
        def counts(name):
            return {'n': 0}
        def step():
            counts('a')['n'] += 1
            return counts('a')
    """,
    "a generator that is made on first use": """
        rng = None
        def step():
            global rng
            rng = rng or random.Random()
            return rng.random()
    """,
    "spawned generators": """
        rng = np.random.default_rng()
        def step():
            return rng.spawn(1)[0].random()
    """,
    "spawned seeds": """
        seeds = np.random.SeedSequence(4)
        def step():
            return seeds.spawn(1)[0].spawn_key
    """,
    "slots": """
        class C:
            __slots__ = ('__n', 'm')
        c = C()
        c._C__n = 0
        def step():
            c._C__n += 1
            return c._C__n
    """,
    "a UserDict": """
        d = collections.UserDict(n=0)
        def step():
            d['n'] += 1
            return d
    """,
    "a defaultdict of lists": """
        d = collections.defaultdict(lambda: [0])
        def step():
            d[len(d) % 2].append(1)
            return dict(d)
    """,
    "a dict's order": """
        d = dict(a=1, b=2, c=3, e=4)
        def step():
            k = next(iter(d))
            d[k] = d.pop(k)
            return k
    """,
    "a queue of dicts": """
        todo = [{'n': n} for n in range(9)]
        def step():
            return todo.pop(0)
    """,
    "a subclass of list": """
        class Ring(list):
            at = 0
        ring = Ring([1, 2])
        ring.at = 0
        def step():
            ring.at += 1
            return ring.at
    """,
    "a new dataclass in a frozen one's place": """
        @dataclasses.dataclass(frozen=True)
        class C:
            n: int
        first = c = C(0)
        def step():
            global c
            c = C(c.n + 1)
            return (first, c)
    """,
    "a tuple with a generator": """
        pair = (0, random.Random(1))
        def step():
            global pair
            pair = (pair[0] + 1, pair[1])
            return (pair[0], pair[1].random())
    """,
    "one row of a large array": """
        a = np.ones((100000, 30))
        def step():
            a[7, 3] *= 2
            return a[7, 3]
    """,
    "one record of many": """
        class R:
            def __init__(self):
                self.w = 1.0
        rows = [R() for _ in range(5000)]
        def step():
            rows[4001].w *= 2
            return rows[4001].w
    """,
    "a generator's bound method": """
        draw = np.random.default_rng(1).random
        def step():
            return draw()
    """,
    "a cached generator with a named argument": """
        @functools.lru_cache(maxsize=4)
        def rng(*, seed):
            return np.random.default_rng(seed)
        def step():
            return rng(seed=3).random()
    """,
    "a defaultdict of generators": """
        rngs = collections.defaultdict(lambda: random.Random(1))
        def step():
            return rngs['a'].random()
    """,
    "an overload": """
        n = [0]
        @functools.singledispatch
        def bump(x):
            return None
        @bump.register
        def _(x: int):
            n[0] += x
            return n[0]
        def step():
            return bump(1)
    """,
    "a global that is named in a text": """
        n = 0
        def step():
            globals()['n'] += 1
            return globals()['n']
    """,
    "a thread's own data": """
        import threading
        local = threading.local()
        local.n = 0
        def step():
            local.n += 1
            return local.n
    """,
    "a context variable": """
        import contextvars
        n = contextvars.ContextVar('n')
        n.set(0)
        def step():
            n.set(n.get() + 1)
            return n.get()
    """,
    "the position in a text": """
        f = io.StringIO('abcdefgh')
        def step():
            return f.read(1)
    """,
    "the position in a file": """
        f = io.BufferedReader(io.BytesIO(bytes(range(9))))
        def step():
            return f.read(1)
    """,
}
NAMED = {
    "a cycle": """
        it = itertools.cycle([1, 2, 3, 4])
        def step():
            return next(it)
    """,
    "a generator function": """
        it = (n for n in range(9))
        def step():
            return next(it)
    """,
    "a list's iterator": """
        it = iter(list(range(9)))
        def step():
            return next(it)
    """,
    "an iterator's bound method": """
        it = itertools.count().__next__
        def step():
            return it()
    """,
    "an event": """
        import threading
        it = threading.Event()
        def step():
            was_set = it.is_set()
            it.set()
            return was_set
    """,
    "a function in another's place": """
        it = np.sin
        def step():
            global it
            old, it = it, np.cos
            return old(1.0)
    """,
    "an array.array": """
        it = array.array('d', [1])
        def step():
            it[0] += 1
            return it[0]
    """,
    "a masked array": """
        it = np.ma.ones(3)
        def step():
            it[0] += 1
            return it[0]
    """,
    "a weak dict": """
        class K:
            pass
        k = K()
        it = weakref.WeakKeyDictionary({k: 0})
        def step():
            it[k] += 1
            return it[k]
    """,
    "a text among many records": """
        class R:
            def __init__(self):
                self.t = ''
        it = [R() for _ in range(5000)]
        def step():
            it[4001].t += 'a'
            return it[4001].t
    """,
}


@pytest.mark.parametrize("kind", [CALLBACK, DATA])
@pytest.mark.parametrize("place", RESTORED)
def test_plain_data_and_generators_come_back_from_anywhere(place, kind):
    assert resume(module(RESTORED[place]), kind)[:2] == (True, [])


@pytest.mark.parametrize("kind", [CALLBACK, DATA])
@pytest.mark.parametrize("place", NAMED)
def test_what_cannot_be_restored_is_named(place, kind):
    is_same, named, _ = resume(module(NAMED[place]), kind)
    assert not is_same and named[0].startswith("Thing.step.it")


def test_a_new_plain_object_of_a_callback_comes_back():
    script = """
        class Meter:
            def __init__(self):
                self.total = 0
        meters = {}
        def step():
            meters.setdefault('loss', Meter()).total += 1
            return meters['loss'].total
    """
    assert resume(module(script))[:2] == (True, [])


def test_a_table_that_a_callback_extends_comes_back():
    pytest.importorskip("pandas")
    script = """
        import pandas
        log = pandas.DataFrame({'loss': [9.0], 'phase': ['a']})
        def step():
            global log
            row = pandas.DataFrame({'loss': [log.loss.sum()], 'phase': ['b']})
            log = pandas.concat([log, row], ignore_index=True)
            return log
    """
    assert resume(module(script))[:2] == (True, [])


def test_a_variable_that_the_new_code_does_not_name_is_passed_over():
    root, step = module(RESTORED["a global"])()
    tracker = tracker_of(root, CALLBACK)
    step()
    other = module("def step(): pass")()[0]
    assert restorer.put(tracker_of(other, CALLBACK), stored(tracker)[0]) == []


X = np.random.default_rng(0).normal(size=(300, 6)).astype("float32")
NAMES = [f"person-{n:04d}.png" for n in range(300)]


class Source:
    """Its first order differs in each run, as that of a folder's files may."""

    def __init__(self, make):
        self.rng, self.samples = np.random.default_rng(3), make(np.random.permutation(300))

    def take(self, rows):
        found = self.samples
        if hasattr(found, "iloc"):
            return found.iloc[rows].reset_index(drop=True)
        if isinstance(found, dict):
            return {key: found[key] for key in np.array(list(found))[rows].tolist()}
        return found[rows] if isinstance(found, np.ndarray) else [found[row] for row in rows]


def table(rows):
    pandas = pytest.importorskip("pandas")
    return pandas.DataFrame({"name": np.array(NAMES)[rows], "x": X[rows, 0], "w": 1.0})


SAMPLES = {
    "array": lambda rows: X[rows],
    "wide array": lambda rows: np.tile(X[rows], 20),
    "labels": lambda rows: X[rows, 0],
    "names": lambda rows: [NAMES[row] for row in rows],
    "array of names": lambda rows: np.array(NAMES)[rows],
    "pairs": lambda rows: [(NAMES[row], X[row]) for row in rows],
    "dicts": lambda rows: [{"name": NAMES[row], "x": X[row]} for row in rows],
    "objects": lambda rows: [Thing(name=NAMES[row], x=X[row]) for row in rows],
    "by name": lambda rows: {NAMES[row]: X[row] for row in rows},
    "table": table,
}


def has_samples(content):
    return b"person-" in content or any(row[:1].tobytes() in content for row in X[:50])


@pytest.mark.parametrize("again", [0, 2])
@pytest.mark.parametrize("size", [300, 270], ids=["all", "some"])
@pytest.mark.parametrize("samples", SAMPLES)
def test_samples_are_stored_as_their_order(samples, size, again):
    def script():
        def step():
            count = len(source.samples)
            source.samples = source.take(source.rng.permutation(count)[: min(count, size)])
            return digests.of(FW, source.samples)

        return (source := Source(SAMPLES[samples])), step

    if samples == "table" and size == 270:
        # A table is not copied, so the rows that it has dropped are gone.
        script_without_copy, kept = script, []

        def script():
            source, step = script_without_copy()
            kept.append(source.samples)
            return source, step

    is_same, named, content = resume(script, DATA, again)
    assert (is_same, named) == (True, []) and not has_samples(content)


@pytest.mark.parametrize("samples", SAMPLES)
def test_other_samples_are_named_and_not_stored(samples):
    files = [pickle.dumps(SAMPLES[samples](range(n, n + 100))) for n in range(0, 70, 10)]

    class Shards:
        def __init__(self):
            self.shard, self.samples = 0, pickle.loads(files[0])

        def on_epoch_end(self):
            self.shard += 1
            self.samples = pickle.loads(files[self.shard])

    _, named, content = resume(lambda: (source := Shards(), source.on_epoch_end), DATA)
    assert named == ["Shards.samples"] and not has_samples(content)


EDITS = {
    "array": lambda samples, row: samples.__setitem__((row, 5), 9),
    "labels": lambda samples, row: samples.__setitem__(row, 9),
    "objects": lambda samples, row: setattr(samples[row], "weight", 9.0),
    "table": lambda samples, row: samples.loc.__setitem__((row, "w"), 9.0),
}


@pytest.mark.parametrize("samples", EDITS)
def test_a_few_edited_numbers_are_stored_without_their_rows(samples):
    def script():
        def step():
            EDITS[samples](source.samples, 100 + source.rng.integers(200))
            return digests.of(FW, source.samples)

        source = Thing(rng=np.random.default_rng(3), samples=SAMPLES[samples](range(300)))
        for record in source.samples if samples == "objects" else ():
            record.weight = 1.0
        return source, step

    is_same, named, content = resume(script, DATA)
    assert (is_same, named) == (True, []) and not has_samples(content)


def test_each_class_of_a_grouped_dataset_has_its_own_order():
    def script():
        def step():
            for group in source.samples.values():
                source.rng.shuffle(group)
            return source.samples

        groups = {label: NAMES[label::3] for label in range(3)}
        return (source := Thing(rng=random.Random(1), samples=groups)), step

    is_same, named, content = resume(script, DATA)
    assert (is_same, named) == (True, []) and not has_samples(content)


@pytest.mark.parametrize("width", [1, 50, 1000, 5000])
def test_the_members_of_a_dataset_are_few_however_it_is_grouped(width):
    records = [Thing(path=f"{n}.png", label=n % width) for n in range(25_000)]
    root = Thing(samples={label: records[label::width] for label in range(width)})
    assert len(tracker_of(root, DATA).members()) <= 1010


@pytest.mark.parametrize("kind", [CALLBACK, DATA])
def test_a_credential_stays_out_and_its_live_value_stays(kind):
    def script(token):
        def step():
            root.client["sent"] += 1
            root.client["headers"] = {"Authorization": f"{token} refreshed"}
            root.api_token = f"{token} refreshed"

        client = {"key": f"{token} key", "sent": 0, "headers": {"Authorization": token}}
        return (root := Thing(client=client, api_token=None)), step

    root, step = script("first-secret")
    tracker = tracker_of(root, kind)
    step()
    state, content = stored(tracker)
    root = script("second")[0]
    assert restorer.put(tracker_of(root, kind), state) == [] and b"secret" not in content
    assert root.client == {"key": "second key", "sent": 1, "headers": {"Authorization": "second"}}


def places(root):
    """Each container or object under a root with its keys, in an order that equal roots share."""
    found, seen = [root], {id(root)}
    for owner in found:
        items = vars(owner) if isinstance(owner, Thing) else owner
        keys = list(items) if isinstance(items, dict) else range(len(items))
        keys = sorted(keys) if isinstance(owner, Thing) else keys
        yield items, keys
        for child in (items[key] for key in keys):
            if isinstance(child, list | dict | Thing) and id(child) not in seen:
                seen.add(id(child))
                found.append(child)


def picture(root):
    """All content under a root, and which of its containers are one and the same."""
    numbers = {}

    def shown(value):
        is_shared = isinstance(value, list | dict | Thing | np.ndarray | random.Random)
        number = numbers.setdefault(id(value), len(numbers)) if is_shared else None
        if isinstance(value, list | dict | Thing):
            return type(value).__name__, number
        return repr(value.getstate() if isinstance(value, random.Random) else value), number

    rows = (dict(sorted(items.items())) if is_object(items) else items for items, _ in places(root))
    return [
        [
            (key, shown(value))
            for key, value in (row.items() if isinstance(row, dict) else enumerate(row))
        ]
        for row in rows
    ]


def is_object(items):
    return isinstance(items, dict) and "is_object" in items


def new_value(pick, depth, with_objects):
    kinds = ["number", "text", "array", "list", "dict", "generator"] + ["object"] * with_objects
    kind = pick.choice(kinds if depth else kinds[:3])
    inner = (new_value(pick, depth - 1, with_objects) for _ in range(pick.randrange(4)))
    return {
        "number": lambda: pick.randrange(5),
        "text": lambda: pick.choice("abc"),
        "array": lambda: np.full(2, pick.randrange(3)),
        "generator": lambda: random.Random(pick.randrange(3)),
        "list": lambda: list(inner),
        "dict": lambda: dict(zip("pqrs", inner, strict=False)),
        "object": lambda: Thing(is_object=1, **dict(zip("pqrs", inner, strict=False))),
    }[kind]()


def mutate(pick, root):
    every = [(items, [key for key in keys if key != "is_object"]) for items, keys in places(root)]
    items, keys = pick.choice(every)
    held = [others[key] for others, names in every for key in names]
    # Arrays in a flat list are stored as values, so another name for one is not kept.
    held = [value for value in held if not isinstance(value, np.ndarray)] or [0]
    value = pick.choice(held) if pick.random() < 0.3 else new_value(pick, 2, with_objects=False)
    action, key = pick.choice(["add", "set", "set", "remove", "use"]), keys and pick.choice(keys)
    if action == "add" or not keys:
        items.append(value) if isinstance(items, list) else items.update(
            {pick.choice("pqtu"): value}
        )
    elif action == "set":
        items[key] = value
    elif action == "remove":
        del items[key]
    elif isinstance(items[key], random.Random):
        items[key].random()
    elif isinstance(items[key], np.ndarray):
        items[key] += 1


@pytest.mark.parametrize("seeds", [range(n, n + 250) for n in range(0, 1000, 250)], ids=str)
def test_any_edits_to_nested_data_come_back_with_what_is_shared(seeds):
    def make(seed):
        pick = random.Random(seed)
        return Thing(is_object=1, **{name: new_value(pick, 3, with_objects=True) for name in "abc"})

    for seed in seeds:
        tracker, pick = tracker_of(root := make(seed), CALLBACK), random.Random(seed)
        for _ in range(seed % 9):
            mutate(pick, root)
        state = stored(tracker)[0]
        tracker = tracker_of(copy := make(seed), CALLBACK)
        # A resume in mid-epoch restores twice.
        for _ in range(2):
            assert restorer.put(tracker, state) == [], seed
            assert picture(copy) == picture(root), seed
        later = tracker_of(third := make(seed), CALLBACK)
        assert restorer.put(later, stored(tracker)[0]) == [] and picture(third) == picture(root), (
            seed
        )


def test_a_credential_in_what_get_state_returns_stays_out():
    class Client(Thing):
        def get_state(self):
            return dict(vars(self))

        def set_state(self, state):
            vars(self).update(state)

    state, content = stored(tracker_of(Client(api_key="first-secret", sent=4), CALLBACK))
    assert restorer.put(tracker_of(live := Client(api_key="second", sent=0), CALLBACK), state) == []
    assert vars(live) == {"api_key": "second", "sent": 4} and b"secret" not in content
