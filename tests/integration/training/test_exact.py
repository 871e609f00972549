"""From any checkpoint, a fresh process ends where the run that wrote it did."""

import json
import shutil

import pytest

import forks
import kerchive
from training import fits
from training.fits import FITS

POINTS = [(name, step) for name, fit in FITS.items() for step in fit.steps]


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    """Imports are slow, so one process resumes them all."""
    chosen = (getattr(item, "callspec", None) for item in request.session.items)
    names = {spec.params.get("fit") for spec in chosen if spec} & FITS.keys()
    root, found, folders = tmp_path_factory.mktemp("fits"), {}, {}
    for name in sorted(names):
        checkpoint = kerchive.Checkpoint(root / name / "whole", every_steps=1, keep=None)
        found[name] = fits.run(name, checkpoint)
        for saved in checkpoint.run:
            if saved.step in FITS[name].steps:
                (folder := root / name / str(saved.step)).mkdir()
                shutil.copy(saved.url, folder)
                if not FITS[name].inexact:
                    shutil.copy(root / name / "whole" / ".kerchive-journal", folder)
                folders[name, saved.step] = folder
    forks.run("-m", "training.fits", *folders.values())
    return found | {k: json.loads((f / "outcome.json").read_text()) for k, f in folders.items()}


@pytest.mark.parametrize(("fit", "step"), POINTS)
def test_it_ends_the_same_or_says_why_not(outcomes, fit, step):
    whole, resumed = outcomes[fit], outcomes[fit, step]
    assert "error" not in resumed, resumed["error"]
    assert resumed["resumed"]["step"] == step
    assert resumed["epochs"] == whole["epochs"]
    if FITS[fit].inexact:
        (reason,) = resumed["resumed"]["reasons"]
        assert FITS[fit].inexact in reason
    else:
        assert resumed["resumed"]["reasons"] == []
        assert resumed["resumed"]["confirmed"] is True
        assert resumed["history"] == whole["history"]
        assert resumed["variables"] == whole["variables"]


@pytest.mark.parametrize(
    "fit",
    sorted(
        {"arrays_and_callbacks", "sequence", "callback_that_has_the_step_traced_again"} & {*FITS}
    ),
)
def test_the_callback_does_not_change_what_fit_does(outcomes, fit):
    assert fits.run(fit, None) == outcomes[fit]


@pytest.mark.parametrize("fit", ["sequence_in_order"])
def test_the_batches_of_a_sequence_that_are_skipped_are_not_loaded(outcomes, fit):
    # Keras itself looks at the first two, and the last epoch takes each once.
    assert [outcomes[fit, 16]["loaded"].count(index) for index in (2, 3)] == [1, 1]


@pytest.mark.only("jax", "torch")
@pytest.mark.skipif(fits.LOADS_AHEAD, reason="Only one step is resumed from")
@pytest.mark.parametrize("fit", ["data_loader"])
def test_the_samples_of_a_data_loader_that_are_skipped_are_not_loaded(outcomes, fit):
    from_the_start, from_the_middle = (len(outcomes[fit, step]["loaded"]) for step in (12, 14))
    assert from_the_start - from_the_middle == 2 * fits.BATCH
