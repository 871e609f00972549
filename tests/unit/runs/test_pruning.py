"""Which checkpoints a run keeps."""

import math
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kerchive
from kerchive import Keep, Run


@pytest.fixture(params=["local", "memory"])
def url(request, tmp_path):
    return tmp_path / "a run" if request.param == "local" else f"memory://runs/{uuid.uuid4()}"


def test_files_that_are_not_the_runs_are_neither_pruned_nor_replaced(model, tmp_path):
    kerchive.save(model, tmp_path / "step-000000000.h5")
    kerchive.save(model, tmp_path / "step-000000009.h5")
    Run(tmp_path, filename="other-{step}.h5").save(1, model)
    for name in ("notes.txt", "step-1.h5", "step-000000001.h5.bak"):
        (tmp_path / name).write_text("mine")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    run = Run(tmp_path, keep=Keep(last=1))
    for step in (1, 2, 3):
        run.save(step, model)
    with pytest.raises(kerchive.ExistsError, match="not saved by a run"):
        run.save(9, model)
    assert run.steps() == [3]
    assert {file: file.read_bytes() for file in before} == before


def test_several_runs_may_share_a_folder(model, url):
    first, second = Run(url, keep=Keep(last=2)), Run(url, keep=Keep(last=2))
    for step in (1, 3, 5):
        first.save(step, model)
        second.save(step + 1, model)
    assert first.steps() == [5, 6]


def test_a_save_that_the_next_would_prune_warns(model, url):
    for step in (5, 6):
        Run(url, keep=Keep(last=2)).save(step, model)
    with pytest.warns(kerchive.CheckpointWarning, match=r"Run\.clear"):
        Run(url, keep=Keep(last=2)).save(2, model)


def test_each_milestone_keeps_the_first_checkpoint_at_or_after_it(model, tmp_path):
    run = Run(tmp_path, keep=Keep(last=1, every=100))
    for step in range(32, 450, 32):
        run.save(step, model, durable=False)
    assert run.steps() == [128, 224, 320, 416, 448]


@given(
    st.lists(
        st.floats(allow_infinity=False, width=16) | st.just(math.nan), min_size=1, max_size=12
    ),
    *(st.integers(1, 3), st.integers(1, 3), st.integers(2, 5), st.sampled_from(["min", "max"])),
)
def test_pruning_after_each_save_keeps_the_union(losses, last, best, every, mode):
    keep, kept = Keep(last=last, best=best, every=every, mode=mode), []
    for step, loss in enumerate(losses, 1):
        kept = keep.select(
            [*kept, kerchive.Saved(step, None, {"val_loss": loss}, 0, 0, "", "", {})]
        )
    steps = range(1, len(losses) + 1)
    rated = [step for step in steps if not math.isnan(losses[step - 1])]
    rated.sort(key=lambda step: losses[step - 1], reverse=mode == "max")
    assert {s.step for s in kept} == {*steps[-last:], *rated[:best], *steps[every - 1 :: every]}
