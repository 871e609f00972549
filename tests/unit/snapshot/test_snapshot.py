"""What can be told from a snapshot alone."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kerchive.snapshot import finite, limits, paths, rank_view, tensors
from kerchive.snapshot.manifest import OptimizerInfo, Rank, State, TensorInfo
from kerchive.snapshot.values import Array
from without_keras import WRITER


def snapshot_of(arrays, **state):
    arrays = {path: np.asarray(array) for path, array in arrays.items()}
    return tensors.snapshot("a snapshot", WRITER, arrays, State(**state))


@given(st.lists(st.text(st.characters(exclude_categories=())), unique=True, max_size=6))
def test_different_names_give_different_parts_of_a_path(names):
    names = {*names, "", ".", "..", "@state", "#0", "%", "a/b", "x" * 200, "x" * 201}
    parts = {paths.escape(name) for name in names}
    assert len(parts) == len(names)
    assert not any("/" in p or p in ("", ".", "..") or p.startswith(("@", "#")) for p in parts)


@pytest.mark.parametrize(
    ("path", "value", "is_trainable", "has_diverged"),
    [
        ("dense/kernel", np.nan, True, True),
        ("dense/kernel", np.inf, True, True),
        ("dense/mask", -np.inf, False, False),
        ("optimizer/m", np.nan, False, True),
        ("accuracy/total", np.nan, False, False),
    ],
)
def test_what_counts_as_divergence(path, value, is_trainable, has_diverged):
    snapshot = snapshot_of(
        {path: [0.0, value]},
        variables={path: is_trainable},
        optimizers={"optimizer": OptimizerInfo("Adam")},
        metrics=["accuracy"],
    )
    assert finite.first_non_finite(snapshot) == (path if has_diverged else "")


def test_each_worker_sees_its_own_state_and_a_new_worker_the_chiefs():
    snapshot = snapshot_of({"seed": [1], "@ranks/1": [2]}, values={"@state/epoch": 5})
    snapshot.manifest.ranks = [Rank(), Rank({"seed": "@ranks/1"}, values={"@state/epoch": 6})]
    views = [rank_view.view(snapshot, rank, 3) for rank in range(3)]
    assert [view.tensor("seed").item() for view in views] == [1, 2, 1]
    assert [view.manifest.state.values["@state/epoch"] for view in views] == [5, 6, 5]


def test_a_subset_lists_the_numeric_tensors_and_leaves_the_whole_as_it_was():
    whole = snapshot_of({"a": [1], "b": [2], "words": np.array([b"x"], object)})
    assert list(tensors.numeric_subset(whole, {"a", "words"}).manifest.tensors) == ["a"]
    assert list(whole.manifest.tensors) == ["a", "b", "words"]


def test_a_manifest_names_each_way_in_which_it_contradicts_itself():
    manifest = snapshot_of({"a": [1.0]}, variables={"a": True}).manifest
    assert list(manifest.contradictions()) == []
    manifest.tensors["a"] = TensorInfo("float32", (2,), 4)
    manifest.metadata = Array("absent")
    assert list(manifest.contradictions()) == [
        "the dtype, shape and size of a disagree",
        "there is no tensor absent",
    ]


def test_brackets_count_towards_the_depth_limit_outside_strings_alone():
    brackets = b"[" * (limits.JSON_DEPTH + 1)
    assert "nests deeper" in limits.excess(brackets)
    assert limits.excess(b'["\\"' + brackets + b'"]') is None
