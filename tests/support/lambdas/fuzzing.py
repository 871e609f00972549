"""Fuzz the readers of bytecode and of formulas, under a cap on memory and on each trial's time.

`python -m lambdas.fuzzing COUNT` runs that many seeded trials of each kind, and counts outcomes.
"""

import collections
import contextlib
import json
import marshal
import random
import resource
import signal
import struct
import sys
import warnings

import numpy as np

from kerchive.introspection.bytecode.reading import read
from kerchive.introspection.formulas import syntax
from lambdas.evaluating import bytecode, function_of

_MOST_SECONDS, _MOST_BYTES = 5, 1 << 30
SAMPLES = [raw for each in bytecode().values() for raw in each.values()]
_PIECES = [
    *(b"r" + struct.pack("<i", n) for n in (0, 1, 2, 3, 9, -1)),
    *(kind + struct.pack("<i", n) for kind in (b"(", b"s", b"l", b">") for n in (2**31 - 1, -1, 2)),
    *(b")\x01" * 300, b"\xa9\x01r\x00\x00\x00\x00", b":NN", b"\x90\xff" * 9, b"\x1b", b"/"),
]


def damaged_bytes(rng):
    """Whatever the bytes are, they are read to text that is safe to show, and nothing is raised."""
    raw = bytearray(rng.choice(SAMPLES))
    for _ in range(rng.choice([1, 1, 2, 5])):
        # The instructions and the constants come first.
        at = int(len(raw) * rng.random() ** 2)
        other = rng.choice(SAMPLES)[at:][: rng.randrange(1, 30)]
        new = rng.choice([bytes([rng.randrange(256)]), bytes([rng.randrange(8)]), other])
        if rng.random() < 0.8:
            raw[at : at + len(new)] = new
        else:
            raw[at : at + rng.randrange(6)] = rng.choice(_PIECES)
    found = read(bytes(raw))
    assert found.source.replace("\n", "").isprintable()
    with contextlib.suppress(syntax.NoFormula):
        syntax.parse(found.source)
    return "refused" if found.obstacle else "read"


def _expression(rng, leaves, forms, depth):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(leaves)
    form = rng.choice(forms)
    return form.format(
        *(_expression(rng, leaves, forms, depth - 1) for _ in range(form.count("{}")))
    )


_OF_NUMBERS = [
    *(f"({{}} {sign} {{}})" for sign in ("+", "-", "*", "<", ">=", "==", "!=")),
    *("(-{})", "(+{})", "({} // 3)", "({} % 7)", "({} / 4.0)", "((-2) ** int({} % 3))", "abs({})"),
    *("max({}, {})", "min(*[{}, {}, 1])", "[{}, {}, 5][1:][0]", "({}, {}, {})[::-1][-1]"),
    *("sum(({}, 2, 3)[:2])", "int(np.prod([{} % 5, 2], axis=0))"),
]
_ASSIGNMENTS = [
    *("{0} = {3}", "{0} += {3}", "{0} = {1} = {3}", "{0}, {1} = {3}, {4}", "{0}, {1} = {1}, {0}"),
    *("{0}, {1}, {2} = {2}, {3}, {0}", "{0}, ({1}, {2}) = [{3}, ({4}, {0})]"),
]


def program(rng):
    """The source of a function of three numbers, which every Python computes alike."""
    leaves = ["a", "b", "c", "1", "-3", "300", "0.5", "-1.5", "True"]
    lines = []
    for _ in range(rng.randrange(5)):
        values = (_expression(rng, leaves, _OF_NUMBERS, 2) for _ in range(2))
        lines.append(rng.choice(_ASSIGNMENTS).format(*rng.choices("abc", k=3), *values))
    lines.append(f"return a, b, c, {_expression(rng, leaves, _OF_NUMBERS, 3)}")
    return "\n    ".join(["def f(a, b, c):", *lines])


def generated_programs(rng):
    """What is read from this Python's bytecode gives what the function itself does."""
    exec(source := program(rng), scope := {"np": np})
    found = read(marshal.dumps(scope["f"].__code__))
    assert function_of(found.source)(2, -5, 7) == scope["f"](2, -5, 7), source
    return "same"


_GREEDY_LEAVES = [
    "x",
    "9",
    "99",
    "10**10",
    "2**1000",
    "'a'",
    "'%999999999d'",
    "[0]",
    "(x, x)",
    "'O'",
]
_GREEDY_LEAVES += ["np.array([9] * 999)", "np.array([2**70])", "None", "1e300", "np.int64(10**10)"]
_GREEDY = [
    *(f"({{}} {sign} {{}})" for sign in ("+", "*", "*", "**", "**", "%", "@", "==", "//")),
    *("[{}, {}]", "[*{}, *{}]", "{}[:, None]", "{}[{}]", "{}[{}, {}]", "np.array({})", "int({})"),
    *("np.array({}, {})", "sum({}, {})", "list({})", "math.prod({})", "np.prod({})", "max({})"),
    *("np.float32({})", "np.exp({}, {})", "{{{}: {}}}", "np.abs({})", "max({}, {})"),
]


def greedy_formulas(rng):
    """A formula may fail, but neither hang nor exhaust memory."""
    lines = [f"x = {_expression(rng, _GREEDY_LEAVES, _GREEDY, rng.choice([1, 2]))}"]
    lines *= rng.choice([1, 60])
    lines.insert(0, f"x = {rng.choice(_GREEDY_LEAVES)}")
    function = function_of("\n    ".join(["def f(x):", *lines, "return x"]))
    if function is None:
        return "refused"
    try:
        function(9)
    except MemoryError:
        raise
    except Exception:
        return "refused"
    return "computed"


def main(count):
    with open("/proc/self/statm") as sizes:
        in_use = int(sizes.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + _MOST_BYTES,) * 2)
    warnings.simplefilter("ignore")
    outcomes = collections.Counter()
    for trial in (damaged_bytes, generated_programs, greedy_formulas):
        for seed in range(count):
            print(trial.__name__, seed, file=sys.stderr)
            # Its default action ends the process, also inside a multiplication.
            signal.setitimer(signal.ITIMER_VIRTUAL, _MOST_SECONDS)
            outcomes[f"{trial.__name__} {trial(random.Random(seed))}"] += 1
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(int(sys.argv[1]))
