"""A script keeps its own names for parts of `state=`, and they still lead there after a resume."""

import collections
import dataclasses
import types

import numpy as np
import pytest

import kerchive
from zoo.base import X, Y, compiled, keras, mlp

pytestmark = pytest.mark.only("torch")


@dataclasses.dataclass
class Tally:
    count: int = 0


class Ring(collections.deque):
    def __init__(self):
        super().__init__(maxlen=4)
        self.position = 0


# Each returns `state=`, what an epoch does to it, and what else the script can see.
def a_tensor_with_its_optimizer():
    import torch

    optimizer = torch.optim.Adam([alpha := torch.zeros(1, requires_grad=True)], 0.1)

    def step(epoch):
        optimizer.zero_grad()
        ((alpha - 3) ** 2).sum().backward()
        optimizer.step()

    return {"alpha": alpha, "optimizer": optimizer}, step, alpha.item


def inner_parts_that_the_script_holds():
    history = {"loss": (losses := []), "sums": (sums := np.zeros(2))}
    return {"history": history}, lambda e: (losses.append(e), sums.__iadd__(e)), history.copy


def a_constant_that_was_only_the_start():
    queue = {"left": (tasks := list(range(9)))}
    return {"queue": queue}, lambda e: queue.update(left=queue["left"][1:]), lambda: (queue, tasks)


def two_entries_that_start_as_one():
    state = {"last": (zeros := np.zeros(2)), "now": zeros, "best": (first := Tally()), "t": first}

    def step(epoch):
        state["last"], state["now"] = state["now"], state["now"] + state["last"] + 1
        state["t"] = Tally(state["t"].count + 1)
        state["best"] = state["t"] if epoch == 1 else state["best"]

    return state, step, state.copy


def an_episode_in_a_list_and_by_itself():
    state = {"episodes": [], "current": None}

    def step(epoch):
        if epoch % 2 == 0:
            state["episodes"].append([])
            state["current"] = state["episodes"][-1]
        state["current"].append(epoch)

    return state, step, state.copy


def a_namespace_that_grows():
    found = types.SimpleNamespace()
    return {"found": found}, lambda e: setattr(found, f"at_{e}", e), lambda: vars(found)


def a_subclass_with_a_position():
    def step(epoch):
        ring.append(epoch)
        ring.position += 1

    return {"ring": (ring := Ring())}, step, lambda: (list(ring), ring.position)


@pytest.mark.parametrize(
    "script",
    [
        a_tensor_with_its_optimizer,
        inner_parts_that_the_script_holds,
        a_constant_that_was_only_the_start,
        two_entries_that_start_as_one,
        an_episode_in_a_list_and_by_itself,
        a_namespace_that_grows,
        a_subclass_with_a_position,
    ],
)
def test_the_script_sees_what_it_would_have_without_the_stop(tmp_path, script):
    def run(folder, epochs):
        state, step, show = script()
        each_epoch = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: step(epoch))
        callbacks = [each_epoch, kerchive.Checkpoint(tmp_path / folder, state=state)]
        compiled(mlp()).fit(X, Y, epochs=epochs, verbose=0, callbacks=callbacks)
        return repr(show())

    run("stopped", 3)
    assert run("stopped", 6) == run("whole", 6)
