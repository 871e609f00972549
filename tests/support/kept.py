"""What people keep in `state=` and `metadata=`. `python -m kept FILE` restores and checks it."""

import argparse
import collections
import dataclasses
import datetime
import enum
import sys
import types
import typing
import zoneinfo

import numpy as np

import kerchive

Transition = collections.namedtuple("Transition", "state action reward next_state")
PARIS = zoneinfo.ZoneInfo("Europe/Paris")


class Mode(enum.Enum):
    TRAIN = "train"
    TUNE = (1, 2)


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


class Moments(typing.NamedTuple):
    first: np.ndarray
    mode: Mode = Mode.TRAIN


@dataclasses.dataclass
class Config:
    rate: float
    sizes: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True, slots=True)
class Point:
    x: int
    config: Config


def buffer(length):
    states = list(np.arange(4 * (length + 1), dtype="float32").reshape(-1, 4))
    steps = (Transition(states[n], n % 3, n / 2, states[n + 1]) for n in range(length))
    return collections.deque(steps, maxlen=2 * length)


def plain():
    return {
        "enums": [Mode.TUNE, Access.READ | Access.WRITE, Access(0), {Mode.TRAIN: 1}],
        "dataclass": Point(1, Config(0.5, [np.arange(3)])),
        "namespace": argparse.Namespace(rate=0.1, inner=types.SimpleNamespace(mode=Mode.TUNE)),
        "namedtuple": Moments(np.ones(2, "float32")),
        "short buffer": buffer(3),
        "long buffer": buffer(600),
        "table": {(n, n % 2): np.full(2, n / 4) for n in range(1100)},
        "structured": np.array([(1, [0.5, 2], b"ab")], [("n", "<i4"), ("x", "f2", 2), ("s", "S3")]),
        "dates": [np.array(["2026-10-25"], "datetime64[D]"), np.timedelta64(3, "s")],
        "zones": [
            datetime.datetime(2026, 10, 25, 2, 30, tzinfo=PARIS, fold=1),
            datetime.time(9, 30, tzinfo=datetime.timezone(datetime.timedelta(hours=1), "CET")),
            PARIS,
        ],
    }


def check(path):
    """Restore into nothing and into empty containers, and compare with `plain`."""
    from zoo.base import mlp

    expected = plain()
    empty = {"short buffer": collections.deque(maxlen=6), "enums": [], "table": {}}
    empty["long buffer"] = collections.deque(maxlen=1200)
    for given in ({}, empty):
        state = dict.fromkeys(expected) | given
        report = kerchive.restore(mlp(), path, state=state)
        assert all(state[name] is container for name, container in given.items())
        for found in (state, report.metadata):
            assert repr(found) == repr(expected)
            assert type(found["long buffer"][0]) is Transition
            assert found["dataclass"].config.__class__ is Config
            assert found["enums"][0] is Mode.TUNE


if __name__ == "__main__":
    # As a module of its own name, and not as __main__, whose classes are others.
    __import__("kept").check(sys.argv[1])
